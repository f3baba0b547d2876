"""From a task's text to the model's tokens."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mhr.errors import UserError
from mhr.models.architecture import Architecture
from mhr.models.tokenizer import Tokenizer, Verbatim
from mhr.tasks.examples import MAX_TARGETS, Example, Segment

FIRST_VIEW_BIT = MAX_TARGETS
"""A source token's role has bit i if target i attends to it, and bit 16 + v if view v pools it."""

DEFAULT_WINDOW = 4096  # T5 has no limit of its own, but attention is quadratic.
_FRAME = -1  # In place of a context piece's index: the head, the tail and special tokens.


@dataclass(frozen=True, slots=True)
class TokenTarget:
    term: str
    tokens: list[int]
    unscored: slice


@dataclass(frozen=True)
class TokenExample:
    windows: list[np.ndarray]
    roles: list[np.ndarray]
    targets: list[TokenTarget]
    has_views: bool
    split_inputs: int  # Segments that took several windows.
    cut_targets: int  # Targets that were longer than the limit.

    @functools.cached_property
    def source_length(self) -> int:
        return sum(map(len, self.windows))

    @functools.cached_property
    def target_length(self) -> int:
        return sum(len(target.tokens) for target in self.targets)

    def flops(self, arch: Architecture) -> float:
        """Of a forward pass with no padding."""
        source, target = self.source_length, self.target_length
        within = sum(len(window) ** 2 for window in self.windows)
        between = source * target / max(len(self.targets), 1)
        return arch.flops(source, target, (within, target**2 / 2, between))


class Tokenizing:
    def __init__(
        self, tokenizer: Tokenizer, arch: Architecture, window: int, target_limit: int
    ) -> None:
        positions = arch.max_positions
        if positions and window > positions:
            raise UserError(f"model.max_input_length is {window}; this model takes {positions}")
        self.tokenizer = tokenizer
        self.window = window or positions or DEFAULT_WINDOW
        self.target_limit = min(target_limit, positions or target_limit)

    def pieces(self, texts: Iterable[str]) -> dict[str, list[int]]:
        """Tokenizes each distinct text once, in one call."""
        distinct = list(dict.fromkeys(texts))
        return dict(zip(distinct, self.tokenizer.encode(distinct), strict=True))

    def windows(self, segments: Sequence[Segment]) -> list[list[tuple[list[int], list[int]]]]:
        """For each segment, each window's tokens and the context piece that each token is from."""
        spaced = [spaced_parts((s.head, *s.context, s.tail)) for s in segments]
        tokens = self.pieces(part for parts in spaced for part in parts)
        return [list(self._deal([tokens[part] for part in parts])) for parts in spaced]

    def _deal(self, parts: list[list[int]]) -> Iterator[tuple[list[int], list[int]]]:
        begin, end = self.tokenizer.begin, [self.tokenizer.end]
        head, tail, pieces = begin + parts[0], parts[-1] + end, list(enumerate(parts[1:-1]))
        if len(head) + len(tail) > self.window // 2:  # Too long to repeat.
            head, tail, pieces = begin, end, [(_FRAME, parts[0]), *pieces, (_FRAME, parts[-1])]
        room = self.window - len(head) - len(tail)
        bodies: list[tuple[list[int], list[int]]] = [([], [])]
        for index, piece in pieces:
            for start in range(0, len(piece), room):
                chunk = piece[start : start + room]
                if len(bodies[-1][0]) + len(chunk) > room:
                    bodies.append(([], []))
                bodies[-1][0].extend(chunk)
                bodies[-1][1].extend([index] * len(chunk))
        for body, origins in bodies:
            yield head + body + tail, [_FRAME] * len(head) + origins + [_FRAME] * len(tail)

    def examples(self, examples: Sequence[Example]) -> list[TokenExample]:
        windows = iter(self.windows([s for example in examples for s in example.segments]))
        texts = self.pieces(
            part for e in examples for t in e.targets for part in spaced_parts((t.prefix, t.text))
        )
        return [
            self._example(example, list(itertools.islice(windows, len(example.segments))), texts)
            for example in examples
        ]

    def _example(
        self,
        example: Example,
        segments: list[list[tuple[list[int], list[int]]]],
        texts: dict[str, list[int]],
    ) -> TokenExample:
        # One role for each piece of each segment; the last entry is the frame's.
        by_piece = [np.zeros(len(s.context) + 1, np.int32) for s in example.segments]
        targets, cut, begin = [], 0, self.tokenizer.begin
        for bit, target in enumerate(example.targets):
            for segment in target.attends:
                by_piece[segment] |= 1 << bit
            prefix, text = (texts[part] for part in spaced_parts((target.prefix, target.text)))
            tokens = [*begin, *prefix, *text, self.tokenizer.end]
            cut += len(tokens) > self.target_limit
            unscored = slice(len(begin), len(begin) + len(prefix))
            targets.append(TokenTarget(target.term, tokens[: self.target_limit], unscored))
        for bit, view in enumerate(example.views, FIRST_VIEW_BIT):
            for segment, piece in view:
                by_piece[segment][slice(None) if piece is None else piece] |= 1 << bit
        pairs = [(own, w) for own, windows in zip(by_piece, segments, strict=True) for w in windows]
        return TokenExample(
            windows=[np.array(tokens, np.int32) for _, (tokens, _) in pairs],
            roles=[own[origins] for own, (_, origins) in pairs],
            targets=targets,
            has_views=bool(example.views),
            split_inputs=sum(len(windows) > 1 for windows in segments),
            cut_targets=cut,
        )


def spaced_parts(parts: Sequence[str]) -> list[str]:
    """Each part with the space that joins it to the text before, which BART's tokens include."""
    spaced, started = [], False
    for part in parts:
        kind = Verbatim if isinstance(part, Verbatim) else str
        spaced.append(kind(" " + part) if started and part else part)
        started |= bool(part)
    return spaced
