"""The sizes and switches that set T5, T5 1.1 and BART apart, read from a published config."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mhr.errors import UserError

BART_POSITION_OFFSET = 2


@dataclass(frozen=True)
class Architecture:
    """Hashable, so that it is the static argument of every compiled function."""

    family: str  # "t5" or "bart"
    vocabulary: int
    width: int
    heads: int
    head_width: int
    mlp_width: int
    encoder_layers: int
    decoder_layers: int
    activation: str
    gated: bool
    tied: bool  # The output projection is the embedding table.
    epsilon: float
    start_id: int  # The decoder's first input.
    end_id: int
    input_scale: float = 1.0
    output_scale: float = 1.0
    buckets: int = 0  # T5's relative positions.
    max_distance: int = 0
    max_positions: int = 0  # BART's learnt positions.
    dtype: str = "float32"  # Of the operands of matrix products; weights stay float32.
    remat: bool = False

    @property
    def is_t5(self) -> bool:
        return self.family == "t5"

    @property
    def axis_sizes(self) -> dict[str, int]:
        """The length of each logical axis of the weights."""
        return {
            "vocabulary": self.vocabulary,
            "width": self.width,
            "joined_heads": self.heads * self.head_width,
            "mlp": self.mlp_width,
            "heads": self.heads,
            "buckets": self.buckets,
            "positions": self.max_positions + BART_POSITION_OFFSET,
            "one": 1,
        }

    def flops(self, source: float, target: float, pairs: Sequence[float]) -> float:
        """Of a forward pass over so many tokens, and so many query and key pairs in the encoder,
        in the decoder and between them."""
        inner = self.heads * self.head_width
        projection = self.width * inner
        mlp = self.width * self.mlp_width * (3 if self.gated else 2)
        encoder = source * (4 * projection + mlp) + pairs[0] * 2 * inner
        decoder = target * (6 * projection + mlp) + source * 2 * projection
        decoder += (pairs[1] + pairs[2]) * 2 * inner
        output = target * self.width * self.vocabulary
        return 2 * (self.encoder_layers * encoder + self.decoder_layers * decoder + output)


def read_architecture(config: Mapping[str, Any], own_output: bool) -> Architecture:
    """`config` is the raw config.json, and `own_output` says whether the weights hold an output
    projection. transformers 5 calls every T5 tied, so its config class cannot be asked."""
    readers = {"t5": _read_t5, "mt5": _read_t5, "bart": _read_bart}
    family = config.get("model_type")
    if family not in readers:
        raise UserError(f"the model's type is {family!r}, and mhr runs T5 and BART")
    try:
        return readers[family](config, own_output)
    except KeyError as error:
        raise UserError(f"the model's config.json lacks {error}") from error


def _read_t5(config: Mapping[str, Any], own_output: bool) -> Architecture:
    mlp = config.get("feed_forward_proj", "relu")
    scaled = config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True))
    return Architecture(
        family="t5",
        vocabulary=config["vocab_size"],
        width=config["d_model"],
        heads=config["num_heads"],
        head_width=config["d_kv"],
        mlp_width=config["d_ff"],
        encoder_layers=config["num_layers"],
        decoder_layers=config.get("num_decoder_layers") or config["num_layers"],
        activation="gelu_new" if mlp == "gated-gelu" else mlp.removeprefix("gated-"),
        gated=mlp.startswith("gated-"),
        tied=scaled or not own_output,
        epsilon=config.get("layer_norm_epsilon", 1e-6),
        start_id=config.get("decoder_start_token_id") or 0,
        end_id=config.get("eos_token_id", 1),
        output_scale=config["d_model"] ** -0.5 if scaled else 1.0,
        buckets=config.get("relative_attention_num_buckets", 32),
        max_distance=config.get("relative_attention_max_distance", 128),
    )


def _read_bart(config: Mapping[str, Any], own_output: bool) -> Architecture:
    for size in ("attention_heads", "ffn_dim"):
        if config[f"encoder_{size}"] != config[f"decoder_{size}"]:
            raise UserError(f"mhr needs a BART whose encoder_{size} equals its decoder_{size}")
    return Architecture(
        family="bart",
        vocabulary=config["vocab_size"],
        width=config["d_model"],
        heads=config["encoder_attention_heads"],
        head_width=config["d_model"] // config["encoder_attention_heads"],
        mlp_width=config["encoder_ffn_dim"],
        encoder_layers=config["encoder_layers"],
        decoder_layers=config["decoder_layers"],
        activation=config.get("activation_function", "gelu"),
        gated=False,
        tied=config.get("tie_word_embeddings", True) or not own_output,
        epsilon=1e-5,
        start_id=config.get("decoder_start_token_id", 2),
        end_id=config.get("eos_token_id", 2),
        input_scale=config["d_model"] ** 0.5 if config.get("scale_embedding") else 1.0,
        max_positions=config["max_position_embeddings"],
    )
