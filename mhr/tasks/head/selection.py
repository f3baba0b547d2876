"""Selects evidence with the sentence head.

An export's standalone.py holds this code too, so it must run without JAX.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mhr.data.records import SentenceId
from mhr.inference.model import LoadedModel
from mhr.inference.prompts import Encoded
from mhr.models.prompts import FRAME
from mhr.tasks.head.candidates import Candidates, Structure
from mhr.tasks.head.network import (
    HEAD_PREFIX,
    RULED_OUT,
    TITLE_TOKENS,
    Head,
    Pooled,
    factors,
    head_weights,
    mean_state,
    read_context,
    sentence_odds,
    unit_vectors,
)


class Selection(NamedTuple):
    """What the head selected, and how sure it is."""

    sentences: dict[SentenceId, float]  # Each one's probability of being evidence, given the pair.
    pair_probability: float  # That the pair of paragraphs is the right one.

    def probabilities(self, order: Sequence[SentenceId]) -> list[float]:
        """For each of these sentences, that the pair is right and the sentence is evidence."""
        return [round(self.pair_probability * self.sentences[sentence], 4) for sentence in order]


def select_evidence(
    model: LoadedModel,
    inputs: Sequence[Candidates],
    encoded: Sequence[Encoded],
    required: Sequence[SentenceId | None] | None = None,
) -> Iterator[Selection]:
    """For each input, the likeliest pair of paragraphs, and the evidence given that pair: every
    sentence that is likelier than not, and at least one from each of the two.

    `encoded` has the states of each input's segments. A `required` sentence is always selected, and
    its paragraph is one of the pair.
    """
    on_host = {k: np.asarray(x) for k, x in model.weights.items() if k.startswith(HEAD_PREFIX)}
    head = head_weights(on_host)
    for each in zip(inputs, encoded, required or [None] * len(inputs), strict=True):
        yield _select(head, *each)


def _select(
    head: Head, candidates: Candidates, encoded: Encoded, required: SentenceId | None
) -> Selection:
    structure = candidates.structure()
    context = read_context(head, pool_pieces(head, candidates, structure, encoded), structure)
    pair_logits = context.pair_logits
    if required:
        holds = np.array(candidates.paragraphs) == required[0]
        pair_logits = np.where(holds[:, None] | holds, pair_logits, RULED_OUT)
    pair = int(pair_logits.argmax())

    logits, log_some = sentence_odds(head, context, pair)
    probabilities = np.exp(-np.logaddexp(0, -logits) - log_some @ context.membership).clip(0, 1)
    chosen = probabilities > 0.5
    for number in divmod(pair, len(pair_logits)):
        chosen[np.where(context.membership[number], logits, RULED_OUT).argmax()] = True
    sentences = {
        (p, s): 1.0 if (p, s) == required else float(probabilities[n])
        for n, (p, s, *_) in enumerate(candidates.pieces)
        if s is not None and (chosen[n] or (p, s) == required)
    }
    return Selection(sentences, float(1 / np.exp(pair_logits - pair_logits.max()).sum()))


def pool_pieces(
    head: Head, candidates: Candidates, structure: Structure, encoded: Encoded
) -> Pooled:
    """What `read_context` takes, from the states of the candidates' segments."""
    states, spans = _piece_states(candidates, encoded)
    gates, values = factors(head, states)
    sums = np.stack([gates[span].T @ values[span] for span in spans])
    directions = unit_vectors(values[:, 1:] - mean_state(sums))

    shape = len(candidates.paragraphs), TITLE_TOKENS
    places, in_title = np.zeros(shape, int), np.zeros(shape, bool)
    for n in np.flatnonzero(structure.position == 0).tolist():
        tokens = np.arange(spans[n].start, spans[n].stop)[:TITLE_TOKENS]
        slots = structure.paragraph[n] - 1, slice(len(tokens))
        places[slots], in_title[slots] = tokens, True
    titles, best = directions[places[in_title]], np.zeros((len(spans), *shape), np.float32)
    for n, span in enumerate(spans):
        best[n, in_title] = (directions[span] @ titles.T).max(0, initial=-1)
    return Pooled(sums, best, in_title.astype(np.float32))


def _piece_states(candidates: Candidates, encoded: Encoded) -> tuple[np.ndarray, list[slice]]:
    """The states without the windows' frames, and each piece's run of them."""
    starts = np.cumsum([0, *(len(segment.context) for segment in candidates.segments)])
    places = np.concatenate(
        [
            np.where(window.pieces == FRAME, FRAME, start + window.pieces)
            for start, windows in zip(starts, encoded.windows, strict=False)
            for window in windows
        ]
    )
    bounds = np.searchsorted(places[places != FRAME], np.arange(starts[-1] + 1))
    wanted = (starts[piece.segment] + piece.place for piece in candidates.pieces)
    return encoded.states()[places != FRAME], [slice(*bounds[n : n + 2]) for n in wanted]
