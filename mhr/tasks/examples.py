"""What a task hands over, all as text: examples to learn from, and prompts to continue."""

from dataclasses import dataclass

MAX_TARGETS, MAX_VIEWS = 16, 15  # Each takes one bit of an int32.


@dataclass(frozen=True, slots=True)
class Segment:
    """Text that is encoded by itself; its parts are joined by spaces.

    Nothing is ever cut. Where the whole is too long for the model, the context is dealt over
    several windows, and each window repeats the head and the tail.
    """

    head: str
    context: tuple[str, ...] = ()
    tail: str = ""

    @property
    def text(self) -> str:
        return " ".join(filter(None, (self.head, *self.context, self.tail)))


@dataclass(frozen=True, slots=True)
class Target:
    term: str  # The loss term that it counts towards.
    text: str
    attends: tuple[int, ...] = (0,)  # Indexes of the example's segments.
    prefix: str = ""  # Given to the decoder first, and not scored.


View = tuple[tuple[int, int | None], ...]
"""Tokens to pool: pairs of a segment, and a piece of its context or None for all of the segment."""


@dataclass(frozen=True, slots=True)
class Example:
    id: str
    kind: str
    segments: tuple[Segment, ...]
    targets: tuple[Target, ...]
    views: tuple[View, ...] = ()

    def __post_init__(self) -> None:
        if len(self.targets) > MAX_TARGETS or len(self.views) > MAX_VIEWS:
            raise ValueError(f"an example has at most {MAX_TARGETS} targets and {MAX_VIEWS} views")


@dataclass(frozen=True, slots=True)
class Prompt:
    segments: tuple[Segment, ...]
    prefix: str = ""
    labels: tuple[str, ...] | None = None  # If given, the output is a list of distinct ones.
