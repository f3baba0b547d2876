import jax
import numpy as np
import pytest

from mhr.decoding.encoding import choose_sizes
from mhr.decoding.search import top_k
from mhr.tasks.examples import Prompt, Segment
from tests.kit import Bench


def prompts_of(records, **options):
    return [Prompt((Segment(record.question),), **options) for record in records]


def test_top_k_is_exact():
    x = np.random.default_rng(0).normal(size=(3, 5000)).astype(np.float32)
    x[0, 10:18] += 10  # All in one block.
    np.testing.assert_array_equal(jax.jit(top_k, static_argnums=1)(x, 8)[1], jax.lax.top_k(x, 8)[1])


def test_rare_sizes_share_a_shape():
    assert choose_sizes([30] * 5 + [250]) == {30: 256, 250: 256}
    assert choose_sizes([30] * 500 + [250]) == {30: 32, 250: 256}


@pytest.mark.parametrize("beams", [1, 3])
def test_refilled_slots_change_no_output(tiny, world, beams):
    # Prefixes of several lengths make the slots finish at different times.
    prompts = [
        Prompt((Segment(record.question),), " ".join(record.question.split()[: n % 5]))
        for n, record in enumerate(world[:13])
    ]
    few, many = (
        Bench(tiny["t5"], overrides={"decode.beams": beams, "decode.batch_size": slots})
        for slots in (3, 16)
    )
    texts = few.generate(6)(prompts, "")
    assert texts == many.generate(6)(prompts, "")
    assert len(set(texts)) > 6


@pytest.mark.parametrize(("family", "beams"), [("t5", 1), ("bart", 3)])
def test_a_constrained_output_lists_distinct_labels(tiny, world, family, beams):
    labels = ("1;", "12;", "the river [1];", "the river [2];", "Peña;")
    bench = Bench(tiny[family], overrides={"decode.beams": beams})
    for text in bench.generate(60)(prompts_of(world[:8], prefix="pick:", labels=labels), ""):
        *named, rest = text.split(";")
        assert named
        assert not rest
        assert len(set(named)) == len(named)
        assert {f"{label.strip()};" for label in named} <= set(labels)


def test_samples_are_distinct_and_depend_only_on_their_prompt(tiny, world):
    generate, prompts = Bench(tiny["t5"]).generate(5), prompts_of(world[:4])
    drawn = generate.sample(prompts, 3, seed=0)
    assert [len(set(texts)) for texts in drawn] == [3] * 4
    assert generate.sample(prompts[::-1], 3, seed=0) == drawn[::-1]
    assert generate.sample(prompts, 3, seed=1) != drawn
