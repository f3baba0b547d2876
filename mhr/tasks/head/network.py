"""The layers of the sentence head, for one example.

1. Each title and sentence is pooled from its tokens. Their mean, its position and its cues make its
   vector. Which other paragraphs it is about is told by cosines: of its tokens with those of their
   titles, and of a gated mean of its tokens with theirs.
2. Each paragraph attends to the others, given those cosines. Nothing depends on their order.
3. Every pair of paragraphs gets a logit. A paragraph paired with itself stands for a single hop.
4. Given one pair, every sentence gets a logit. A sentence outside the pair adds a further hop.

The functions use only the array API, so training runs them in JAX, and prediction in NumPy. An
export's standalone.py holds them too. P counts the paragraphs, and N the titles and sentences.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mhr.tasks.cues import CUES
from mhr.tasks.head.candidates import Structure

HEAD_PREFIX = "sentence_head."
"""Of the names of the head's weights."""

HIDDEN, ATTENTION_HEADS, SIMILARITIES = 64, 4, 4
POSITIONS = 8  # A title has the first, and late sentences share the last.
TITLE_TOKENS = 8  # Only so many of a title's are looked for in other paragraphs.

SCALES = {"piece": 1.0, "paragraph": 1.0, "gate": 4.0}
USUAL_SCALE = 10.0
"""A weight is stored divided by its scale, so under Adam it learns so many times as fast as the
pretrained ones. The small layers need that, to be trained within a few hundred updates. Those that
read the encoder's states would memorize the records."""

FIRST_RULE = (2.0, 2.0, 0.5, -4.0)
OUTSIDE_LOGIT = -5.0
"""Gold paragraphs alone cannot teach which paragraphs to choose, so the head starts from a rule:
see `_rule_features`. A sentence outside the chosen pair starts so much less likely."""

RULED_OUT = -1e9  # In place of the logit of what cannot be chosen.

Head = Mapping[str, Any]


class Pooled(NamedTuple):
    """All that the head needs of the tokens."""

    sums: Any  # [N, 2, 1 + width] Over each piece's tokens, of the outer products of `factors`.
    best_cosines: Any  # [N, P, TITLE_TOKENS] Of any of a piece's tokens with each token of a title.
    in_title: Any  # [P, TITLE_TOKENS] Whether each title has that token.


class Context(NamedTuple):
    """What the head has made of a context, before any pair is chosen."""

    pair_logits: Any  # [P, P], of the pairs p <= q. The rest are `RULED_OUT`.
    position: Any  # [N], as in `Structure`.
    membership: Any  # [P, N] Whether each piece is in each paragraph.
    pieces: Any  # [N, HIDDEN]
    similarities: Any  # [N, P, SIMILARITIES] Of each piece to each other paragraph.


def initial_head(width: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """The head's first weights, for encoder states of this width. Matrices are [in, out]."""

    def matrix(inputs: int, outputs: int = HIDDEN, gain: float = 1.0) -> np.ndarray:
        return rng.normal(0, gain / inputs**0.5, (inputs, outputs))

    weights = {
        "gate": matrix(width, 1, 0.1),
        "piece": matrix(width, gain=0.01),
        "paragraph": matrix(width, gain=0.01),
        "positions": matrix(POSITIONS, gain=2),
        "cues": matrix(len(CUES), gain=2),
        "summary": matrix(HIDDEN),
        "attention.logits": matrix(HIDDEN, ATTENTION_HEADS, 0.1),
        "attention.output": matrix(HIDDEN, gain=0.5),
        "pair.single": rng.normal(0, 1, HIDDEN),
        "pair.logit": matrix(HIDDEN, 1, 0.01),
        "pair.rule": np.array(FIRST_RULE),
        "sentence.similarities": matrix(SIMILARITIES),
        "sentence.outside": np.zeros(HIDDEN),
        "sentence.own": matrix(HIDDEN, gain=0.3),
        "sentence.other": matrix(HIDDEN, gain=0.3),
        "sentence.earlier": matrix(HIDDEN, gain=0.3),
        "sentence.up": matrix(HIDDEN, 2 * HIDDEN),
        "sentence.down": matrix(2 * HIDDEN),
        "sentence.logit": matrix(HIDDEN, 1, 0.1),
    }
    for layer in ("attention", "pair"):
        weights |= {f"{layer}.{side}": matrix(HIDDEN, gain=0.5) for side in ("own", "other")}
        weights[f"{layer}.similarities"] = matrix(4 * SIMILARITIES)
        weights[f"{layer}.bias"] = np.zeros(HIDDEN)
    return {
        HEAD_PREFIX + name: (weight / SCALES.get(name, USUAL_SCALE)).astype(np.float32)
        for name, weight in weights.items()
    }


def head_weights(weights: Mapping[str, Any]) -> Head:
    """The head's part of a model's weights, as the functions below take it."""
    names = (name.removeprefix(HEAD_PREFIX) for name in weights if name.startswith(HEAD_PREFIX))
    return {name: weights[HEAD_PREFIX + name] * SCALES.get(name, USUAL_SCALE) for name in names}


def factors(head: Head, states: Any) -> tuple[Any, Any]:
    """Each token's gate [tokens, 2] and its standardized state [tokens, 1 + width], both after a 1.

    Summed over some tokens, their outer product holds the count of those tokens, the sum of their
    states, and both again under the gate.
    """
    xp = states.__array_namespace__()
    states, ones = _standardized(states), xp.ones_like(states[:, :1])
    gate = (1 + xp.tanh(states @ head["gate"] / 2)) / 2  # A sigmoid that cannot overflow.
    return xp.concat([ones, gate], axis=1), xp.concat([ones, states], axis=1)


def mean_state(sums: Any) -> Any:
    """The mean [..., width] over a whole context, from its pieces' sums [..., N, 2, 1 + width].

    All states share a large part of it, so it is taken away before any cosine.
    """
    xp = sums.__array_namespace__()
    whole = xp.sum(sums[..., 0, :], axis=-2)
    return whole[..., 1:] / xp.maximum(whole[..., :1], 1)


def unit_vectors(x: Any) -> Any:
    """Along the last axis. A zero vector stays zero, and has a finite gradient."""
    return x / (x.__array_namespace__().sum(x * x, axis=-1, keepdims=True) + 1e-6) ** 0.5


def read_context(head: Head, pooled: Pooled, structure: Structure) -> Context:
    """Scores the pairs of paragraphs."""
    sums, count = pooled.sums, len(pooled.in_title)
    xp = sums.__array_namespace__()
    membership = xp.astype(structure.paragraph == 1 + xp.arange(count)[:, None], sums.dtype)
    present, single = xp.any(membership > 0, axis=1), xp.eye(count, dtype=sums.dtype)
    others = (1 - single) * present  # [P, P]

    totals = sums[:, 0, 1:]
    pieces = _standardized(totals) @ head["piece"] + _embedded(head, structure)
    pieces += membership.mT @ (_standardized(membership @ totals) @ head["paragraph"])
    paragraphs = _strongest(membership, pieces) @ head["summary"]

    similarities = _similarities(pooled, membership, structure.position)
    similarities *= (membership.mT @ others)[..., None]
    flat, is_title = xp.reshape(similarities, (len(sums), -1)), structure.position == 0
    of_sentences, of_title = (
        _strongest(membership * ~is_title, flat),
        (membership * is_title) @ flat,
    )
    links = xp.concat(
        [xp.reshape(x, (count, count, -1)) for x in (of_sentences, of_title)], axis=-1
    )
    both_ways = xp.concat([links, xp.moveaxis(links, 0, 1)], axis=-1)

    def edges(layer: str, paragraphs: Any) -> Any:
        """[P, P, HIDDEN]: what each paragraph makes of each other one."""
        own = paragraphs @ head[f"{layer}.own"] + head[f"{layer}.bias"]
        other = paragraphs @ head[f"{layer}.other"]
        return own[:, None] + other + both_ways @ head[f"{layer}.similarities"]

    paragraphs += _attend(head, _relu(edges("attention", paragraphs)), others)
    hidden = _relu(edges("pair", paragraphs) + single[..., None] * head["pair.single"])
    logits = (hidden @ head["pair.logit"])[..., 0]
    logits += _rule_features(membership, structure, links[..., 0]) @ head["pair.rule"]
    pair_logits = xp.where(xp.triu(present[:, None] & present), logits + logits.mT, RULED_OUT)
    return Context(pair_logits, structure.position, membership, pieces, similarities)


def sentence_odds(head: Head, context: Context, pair: Any) -> tuple[Any, Any]:
    """Each piece's logit [N], given a pair of paragraphs, which is an index into the flat [P, P].

    Sentences are evidence independently of each other, except that each paragraph of the pair has
    some. The second result [P] is the log-probability of that under the logits, or 0 for a
    paragraph outside the pair. A selection's probability is divided by it.
    """
    xp, membership = context.pieces.__array_namespace__(), context.membership
    count, dtype = len(membership), membership.dtype
    numbers = xp.arange(count)
    in_pair = xp.astype((numbers == pair // count) | (numbers == pair % count), dtype)
    partners = in_pair * (1 - xp.eye(count, dtype=dtype))  # [P, P] The rest of the pair, for each.
    partners /= xp.maximum(xp.sum(partners, axis=1, keepdims=True), 1)

    similarities = ((membership.mT @ partners)[:, None] @ context.similarities)[:, 0]
    x = context.pieces + similarities @ head["sentence.similarities"]
    summaries = _strongest(membership, x)
    around = summaries @ head["sentence.own"] + partners @ summaries @ head["sentence.other"]
    around += (1 - in_pair[:, None]) * head["sentence.outside"]
    x += membership.mT @ around + _earlier(x, context.position) @ head["sentence.earlier"]
    x += _relu(x @ head["sentence.up"]) @ head["sentence.down"]
    logits = (x @ head["sentence.logit"])[:, 0] + OUTSIDE_LOGIT * (1 - in_pair) @ membership
    logits = xp.where(context.position > 0, logits, RULED_OUT)
    log_none = -(membership @ xp.logaddexp(logits, 0))
    return logits, in_pair * xp.log(1e-30 - xp.expm1(xp.where(in_pair > 0, log_none, -1)))


def _embedded(head: Head, structure: Structure) -> Any:
    """[N, HIDDEN]: the sum of each piece's position's vector and its cues'."""
    xp, dtype = structure.position.__array_namespace__(), head["cues"].dtype
    positions = xp.minimum(structure.position, POSITIONS - 1)[:, None] == xp.arange(POSITIONS)
    cues = xp.astype(_cue_bits(structure), dtype)
    return xp.astype(positions, dtype) @ head["positions"] + cues @ head["cues"]


def _rule_features(membership: Any, structure: Structure, holds_title: Any) -> Any:
    """[P, P, 4]: whether one paragraph has the cue `answer`; whether it has a `link` and the other
    a `target`; how much of the other's title its sentences hold; and whether the two are one."""
    xp, dtype = membership.__array_namespace__(), membership.dtype
    has_cue = xp.minimum(membership @ xp.astype(_cue_bits(structure), dtype), 1)
    answer, link, target = (has_cue[:, CUES.index(cue)] for cue in ("answer", "link", "target"))
    single = xp.eye(len(membership), dtype=dtype)
    features = xp.broadcast_arrays(answer[:, None], link[:, None] * target, holds_title, single)
    return xp.stack(features, axis=-1)


def _cue_bits(structure: Structure) -> Any:
    """[N, cues]"""
    return (structure.cues[:, None] >> structure.cues.__array_namespace__().arange(len(CUES))) & 1


def _similarities(pooled: Pooled, membership: Any, position: Any) -> Any:
    """[N, P, SIMILARITIES]: how much of a paragraph's title a piece holds, as in ColBERT; and the
    cosine of its gated mean with that of the title, of the first sentence and of the paragraph.
    Each is scaled to vary by about 1."""
    sums, in_title, xp = pooled.sums, pooled.in_title, pooled.sums.__array_namespace__()
    held = xp.sum((pooled.best_cosines - 0.3) * in_title, axis=-1)
    held /= xp.maximum(xp.sum(in_title, axis=-1), 1)
    keys = sums[:, 1, 1:] - sums[:, 1, :1] * mean_state(sums)
    parts = xp.stack([membership * (position == 0), membership * (position == 1), membership])
    cosines = unit_vectors(keys) @ unit_vectors(parts @ keys).mT  # [3, N, P]
    return xp.concat([5 * held[..., None], 1.5 * xp.moveaxis(cosines, 0, -1)], axis=-1)


def _attend(head: Head, edges: Any, visible: Any) -> Any:
    """What each paragraph gathers [P, HIDDEN] along its edges to the `visible` [P, P] ones."""
    xp, count = edges.__array_namespace__(), len(edges)
    logits = xp.where(visible[..., None] > 0, edges @ head["attention.logits"], RULED_OUT)
    weights = xp.exp(logits - xp.max(logits, axis=1, keepdims=True))
    weights = weights / xp.sum(weights, axis=1, keepdims=True) * visible[..., None]
    values = xp.reshape(edges, (count, count, ATTENTION_HEADS, -1))
    gathered = xp.sum(weights[..., None] * values, axis=1)
    return xp.reshape(gathered, (count, HIDDEN)) @ head["attention.output"]


def _strongest(membership: Any, x: Any) -> Any:
    """For each paragraph, about the largest positive value of each feature of its pieces. It is a
    4-norm, which takes one product, where a maximum would take an array [P, N, features]."""
    squares = _relu(x) * x
    return (membership @ (squares * squares) + 1e-8) ** 0.25


def _earlier(x: Any, position: Any) -> Any:
    """For each sentence, the largest positive value of each feature of the few that come before it
    in its paragraph."""
    xp = x.__array_namespace__()
    before = [xp.roll(x, n, axis=0) * (position > n)[:, None] for n in range(1, POSITIONS)]
    return _relu(xp.max(xp.stack(before), axis=0))


def _relu(x: Any) -> Any:
    return x.__array_namespace__().maximum(x, 0)


def _standardized(x: Any) -> Any:
    """A layer norm without weights."""
    centred = x - x.__array_namespace__().mean(x, axis=-1, keepdims=True)
    return unit_vectors(centred) * x.shape[-1] ** 0.5
