"""What Hugging Face calls each weight. mhr uses the same names in memory and in checkpoints."""

from typing import NamedTuple


class Names(NamedTuple):
    embedding: str
    positions: str  # T5's relative bias, or BART's position table.
    stack_norm: str  # After the last block in T5, before the first in BART.
    block: str
    attention: tuple[str, str]  # A sublayer and its norm.
    cross: tuple[str, str]
    mlp: tuple[str, str]
    projections: tuple[str, str, str, str]
    mlp_parts: tuple[str, str]

    def sublayers(self, stack: str, index: int) -> list[tuple[str, str]]:
        """The names of each sublayer of a block and of its norm, in order."""
        block = self.block.format(stack=stack, index=index)
        pairs = [self.attention, *[self.cross] * (stack == "decoder"), self.mlp]
        return [
            (block + layer.format(n=n), block + norm.format(n=n))
            for n, (layer, norm) in enumerate(pairs)
        ]


OUTPUT = "lm_head.weight"
OUTPUT_BIAS = "final_logits_bias"

NAMES = {
    "t5": Names(
        embedding="shared.weight",
        positions="{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight",
        stack_norm="{stack}.final_layer_norm",
        block="{stack}.block.{index}",
        attention=(".layer.{n}.SelfAttention", ".layer.{n}.layer_norm"),
        cross=(".layer.{n}.EncDecAttention", ".layer.{n}.layer_norm"),
        mlp=(".layer.{n}.DenseReluDense", ".layer.{n}.layer_norm"),
        projections=("q", "k", "v", "o"),
        mlp_parts=("wi", "wo"),
    ),
    "bart": Names(
        embedding="model.shared.weight",
        positions="model.{stack}.embed_positions.weight",
        stack_norm="model.{stack}.layernorm_embedding",
        block="model.{stack}.layers.{index}",
        attention=(".self_attn", ".self_attn_layer_norm"),
        cross=(".encoder_attn", ".encoder_attn_layer_norm"),
        mlp=("", ".final_layer_norm"),
        projections=("q_proj", "k_proj", "v_proj", "out_proj"),
        mlp_parts=("fc1", "fc2"),
    ),
}
