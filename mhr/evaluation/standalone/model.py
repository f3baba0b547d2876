"""An export in `transformers`, with the calls that a task makes of `LoadedModel`.

It decodes one prompt at a time, by the rules of `mhr.inference`.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import safetensors.numpy
import torch
import transformers

from mhr.evaluation.standalone.generation import generation_options
from mhr.inference import loops
from mhr.inference.decoder import FIRST_CAPACITY
from mhr.inference.prompts import Prompt
from mhr.inference.search import IMPOSSIBLE, Strategy
from mhr.inference.settings import DecodeSettings
from mhr.models.peft_format import ADAPTER_CONFIG
from mhr.models.pretrained import EXPORTED_CONFIG, TASK_WEIGHTS
from mhr.models.prompts import PromptTokenizer, Segment, View, Window, view_members
from mhr.models.tokenizer import Tokenizer

_LOOP_CHECKS = tuple(FIRST_CAPACITY * 4**n for n in range(5))
"""The lengths at which mhr enlarges an output's cache, and looks for a loop."""


@dataclass(frozen=True, eq=False)
class EncodedSegments:
    """Some segments' encoder states, from `ExportedModel.encode`."""

    segments: tuple[Segment, ...]
    windows: list[list[Window]]  # Of each segment.
    tensor: torch.Tensor  # [tokens, width]

    def states(self) -> np.ndarray:
        """The states of all the windows, in order [tokens, width]."""
        return self.tensor.float().cpu().numpy()

    def pool(self, views: Sequence[View]) -> np.ndarray:
        """Each view's mean state [views, width]."""
        members = view_members(views, self.segments, self.windows).T.astype(np.float32)
        return members @ self.states() / np.maximum(members.sum(1, keepdims=True), 1)


class ExportedModel:
    """The model in an export's folder, in float32.

    Attributes:
        config: the run's settings. Those of decoding may be changed: `config.decode.beams = 4`.
        network: the `transformers` model.
        weights: those that the run's task added, by name.
    """

    def __init__(self, folder: str | os.PathLike, device: str = "cpu", base: str = "") -> None:
        """For a LoRA adapter, `base` replaces the name of the model that it adapts."""
        folder = Path(folder)
        settings = (folder / EXPORTED_CONFIG).read_bytes()
        saved = json.loads(settings, object_hook=lambda values: SimpleNamespace(**values))
        self.config = saved.config
        self.config.decode.samples = 0  # PyTorch cannot repeat JAX's random draws.
        self.network = _load_network(folder, base).to(device).eval()
        file = folder / TASK_WEIGHTS
        self.weights = safetensors.numpy.load_file(file) if file.exists() else {}
        definition = (folder / "tokenizer.json").read_text("utf-8")
        self.tokenizer = Tokenizer(definition, format_1=saved.format_1_tokens)
        first = self.network.generation_config.forced_bos_token_id
        self._begin = [] if first is None else [first]  # The tokens that every output starts with.
        self._end = self.network.generation_config.eos_token_id
        self._max_length = getattr(self.network.config, "max_position_embeddings", None)
        spec: Any = SimpleNamespace(max_length=self._max_length)
        self._prompts = PromptTokenizer(self.tokenizer, spec, self.config.model.max_input_length)

    def encode(self, inputs: Sequence[Sequence[Segment]], title: str = "") -> list[EncodedSegments]:
        """The encoder's states for each input, which is one or more segments."""
        return list(map(self._encode, inputs))

    def generate(
        self, prompts: Sequence[Prompt], title: str = "", *, limit: int = 0, greedy: bool = False
    ) -> list[str]:
        """Each prompt's output, by the settings in `config.decode`.

        `limit` replaces `decode.max_new_tokens`. `greedy` sets aside beams and any ban on repeats.
        """
        settings = DecodeSettings.of(self.config)
        strategy = Strategy() if greedy else settings.strategy
        limit = limit or settings.max_new_tokens
        break_loops = settings.break_loops and not greedy
        outputs = [self._write(prompt, strategy, limit, break_loops) for prompt in prompts]
        return self.tokenizer.decode(outputs)

    def score(
        self, prompts: Sequence[Prompt], texts: Sequence[str], title: str = ""
    ) -> list[float]:
        """The log-probability of each text given its prompt, of the tokens that training scores."""
        return list(map(self._score, prompts, texts))

    @torch.inference_mode()
    def _score(self, prompt: Prompt, text: str) -> float:
        ((prefix, tokens),) = self._prompts.parts([(prompt.prefix, text)])
        labels = torch.tensor(
            [*self._begin, *prefix, *tokens, self._end], device=self.network.device
        )
        logits = self.network(encoder_outputs=(self._states(prompt),), labels=labels[None]).logits[
            0
        ]
        losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
        return -float(losses.sum() - losses[len(self._begin) :][: len(prefix)].sum())

    def _states(self, prompt: Prompt) -> torch.Tensor:
        """All that the decoder attends to [1, tokens, width]."""
        new = self._encode(prompt.segments) if prompt.segments else None
        parts: list[Any] = [new, prompt.encoded]
        return torch.cat([part.tensor for part in parts if part])[None]

    @torch.inference_mode()
    def _encode(self, segments: Sequence[Segment]) -> EncodedSegments:
        windows, encoder = self._prompts.windows(segments), self.network.get_encoder()
        states = [
            encoder(input_ids=torch.tensor([window.tokens.tolist()], device=self.network.device))
            for of_segment in windows
            for window in of_segment
        ]
        joined = torch.cat([output.last_hidden_state[0] for output in states])
        return EncodedSegments(tuple(segments), windows, joined)

    @torch.inference_mode()
    def _write(
        self, prompt: Prompt, strategy: Strategy, limit: int, break_loops: bool
    ) -> list[int]:
        """The output's tokens, without the prefix and the end token."""
        states = self._states(prompt)
        ((prefix, *labels),) = self._prompts.parts([(prompt.prefix, *(prompt.labels or ()))])
        limit += len(prefix)
        limit = min(limit, self._max_length or limit)
        forced = [*self._begin, *prefix]
        rules = _Rules(forced, None if prompt.labels is None else labels, self._end)
        if not break_loops or prompt.labels is not None:
            return self._search(states, strategy, limit, [rules])[len(forced) :]
        try:
            tokens = self._search(states, strategy, limit, [rules, rules.stop_loop])
            if len(tokens) + 1 < limit or not loops.repeats_an_ngram(tokens[len(forced) :]):
                return tokens[len(forced) :]
        except _Looping:
            pass
        banning = replace(strategy, no_repeat=loops.BANNED_NGRAM)
        shorter = min(limit, len(forced) + loops.RETRY_TOKENS)
        return self._search(states, banning, shorter, [rules])[len(forced) :]

    def _search(
        self, states: torch.Tensor, strategy: Strategy, limit: int, processors: list[Any]
    ) -> list[int]:
        """What `transformers` writes between the decoder's start token and the end token."""
        output = self.network.generate(
            encoder_outputs=transformers.modeling_outputs.BaseModelOutput(states),
            attention_mask=torch.ones(states.shape[:2], dtype=torch.long, device=states.device),
            logits_processor=transformers.LogitsProcessorList(processors),
            **generation_options(strategy, limit),
        )
        tokens = output[0, 1:].tolist()
        return tokens[: tokens.index(self._end)] if self._end in tokens else tokens


class _Looping(Exception):
    """Ends a search whose best output has fallen into a loop."""


@dataclass(frozen=True)
class _Rules:
    """A logits processor. An output starts with `forced`. Given `labels`, it goes on with one or
    more of them, each at most once."""

    forced: list[int]
    labels: list[list[int]] | None
    end: int

    def __call__(self, sequences: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        position = sequences.shape[1] - 1  # The first is the decoder's start token.
        ruled = torch.full_like(scores, IMPOSSIBLE)
        if position < len(self.forced):
            ruled[:, self.forced[position]] = 0
        elif self.labels is None:
            return scores
        else:
            for beam, written in enumerate(sequences[:, 1 + len(self.forced) :].tolist()):
                allowed = self._next_tokens(self.labels, written)
                ruled[beam, allowed] = scores[beam, allowed]
        return ruled

    def stop_loop(self, sequences: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """A logits processor that changes nothing, but may raise `_Looping`."""
        best = sequences[0, 1:].tolist()
        if len(best) in _LOOP_CHECKS and loops.is_periodic(best[len(self.forced) :]):
            raise _Looping
        return scores

    def _next_tokens(self, labels: list[list[int]], written: list[int]) -> list[int]:
        unused, begun = labels, []
        for token in written:
            begun.append(token)
            if begun in unused:
                unused, begun = [label for label in unused if label != begun], []
        allowed = [label[len(begun)] for label in unused if label[: len(begun)] == begun]
        may_end = not begun and (written or not unused)
        return [*allowed, self.end] if may_end else allowed


def _load_network(folder: Path, base: str) -> Any:
    load = transformers.AutoModelForSeq2SeqLM.from_pretrained
    if not (folder / ADAPTER_CONFIG).exists():
        return load(folder, dtype=torch.float32)
    import peft

    base = base or json.loads((folder / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
    adapted = peft.PeftModel.from_pretrained(load(base, dtype=torch.float32), folder)
    network: Any = adapted.get_base_model()
    # The base's own settings, such as a least length, describe another use of it.
    network.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return network
