import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mhr.models.attention import attend, relative_buckets, spread_bias, toeplitz
from mhr.models.backend import put_rows
from mhr.models.cpu_attention import attend_by_head, band_height
from mhr.models.dropout import Dropout
from mhr.models.packing import fit, standard_size
from tests.kit import relative_error


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_masks_are_fair_and_independent(rate):
    streams = [Dropout(rate, jnp.uint32(key)).fork(site) for key in (0, 1) for site in (0, 1)]
    masks = [np.asarray(stream.keep((512, 512))) for stream in streams]
    shifted = [np.roll(masks[0], by, axis) for axis in (0, 1) for by in (1, 2, 16, 256)]
    noise = 5 / 512  # Five standard errors of a correlation.
    for mask in masks:
        assert abs(mask.mean() - (1 - rate)) < noise * (rate * (1 - rate)) ** 0.5
        for axis in (0, 1):
            assert mask.mean(axis).var() == pytest.approx(rate * (1 - rate) / 512, rel=0.3)
    correlations = np.corrcoef([mask.ravel() for mask in masks + shifted])
    assert np.abs(correlations - np.eye(len(correlations))).max() < noise
    assert streams[0](jnp.ones((512, 512))).mean() == pytest.approx(1, abs=noise)


@pytest.mark.parametrize("causal", [False, True])
def test_buckets_are_those_of_transformers(causal):
    torch = pytest.importorskip("torch", reason="PyTorch is the oracle")
    from transformers.models.t5.modeling_t5 import T5Attention

    offsets = np.arange(-600, 600)
    expected = T5Attention._relative_position_bucket(torch.tensor(offsets), not causal, 32, 128)
    np.testing.assert_array_equal(relative_buckets(offsets, 32, 128, causal), expected)


def test_toeplitz_holds_key_minus_query():
    diagonals, matrix = jnp.arange(-6, 6)[None], np.arange(6)[None] - np.arange(6)[:, None]
    np.testing.assert_array_equal(toeplitz(diagonals, 6)[0], matrix)
    strip = toeplitz(diagonals, 2)[0]
    np.testing.assert_array_equal(np.vstack([strip[:, at : at + 6] for at in (4, 2, 0)]), matrix)


@pytest.mark.parametrize(("length", "bands"), [(24, 1), (912, 4)])
def test_attention_by_head_has_the_gradients_of_plain_attention_under_dropout(length, bands):
    rng = np.random.default_rng(0)
    q, k, v, g = (np.float32(rng.normal(size=(2, 3, length, 8))) for _ in range(4))
    bias, mask = np.float32(rng.normal(size=(3, 2 * length))), rng.random((2, length, length)) < 0.7
    dropout, height = Dropout(0.3, jnp.uint32(7)), length // bands
    assert band_height(length) == height

    def plain(q, k, v, bias):
        def part(head, band):
            h, rows = slice(head, head + 1), slice(band * height, (band + 1) * height)
            own = (
                mask[:, rows],
                toeplitz(bias, length)[h, rows],
                dropout.fork(head * bands + band),
            )
            return attend(q[:, h, rows], k[:, h], v[:, h], *own, "float32")

        heads = [jnp.concatenate([part(head, n) for n in range(bands)], 2) for head in range(3)]
        return jnp.concatenate(heads, 1)

    def by_head(q, k, v, bias):
        return attend(q, k, v, mask, spread_bias(bias, "bfloat16"), dropout, "bfloat16")

    def outputs(function):
        out, pullback = jax.vjp(function, q, k, v, bias)
        return out, *pullback(g)

    pairs = zip(*(jax.jit(outputs, static_argnums=0)(f) for f in (by_head, plain)), strict=True)
    assert max(relative_error(*pair) for pair in pairs) < 0.02


def test_fitted_sequences_never_overlap():
    rng = np.random.default_rng(0)
    for _ in range(50):
        lengths = rng.integers(1, 33, rng.integers(1, 40)).tolist()
        places, rows = fit(lengths, 32)
        used = np.zeros((rows, 32), int)
        for (row, start), length in zip(places, lengths, strict=True):
            used[row, start : start + length] += 1
        assert used.max() == 1
        assert used.sum() == sum(lengths)
        assert rows <= 11 / 9 * -(-sum(lengths) // 16)


def test_standard_sizes():
    assert sorted({standard_size(n) for n in range(200)}) == [32, 48, 64, 96, 128, 192, 256]
    assert sorted({standard_size(n) for n in range(800, 2049)}) == [1024, 1280, 1536, 1792, 2048]
    assert all(standard_size(n, 1) >= n for n in range(200))


@pytest.mark.parametrize("rows", [18, 19])
def test_attention_by_head_takes_many_rows_in_parts(rows):
    rng = np.random.default_rng(0)
    q, k, v = (np.float32(rng.normal(size=(rows, 2, 24, 8))) for _ in range(3))
    bias, mask = np.float32(rng.normal(size=(2, 24, 24))), rng.random((rows, 24, 24)) < 0.7

    def gradients(function, *more):
        def total(q, k, v, bias):
            return jnp.square(function(q, k, v, mask, bias, Dropout(), *more)).sum()

        return jax.jit(jax.grad(total, (0, 1, 2, 3)))(q, k, v, bias)

    pairs = zip(gradients(attend_by_head), gradients(attend, "float32"), strict=True)
    assert max(relative_error(*pair) for pair in pairs) < 0.02


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_rows_are_put_in_their_places_or_skipped(dtype):
    new = jnp.array([[1, 2], [3, 4], [5, 6]], dtype)
    filled = jax.jit(put_rows)(jnp.zeros((4, 2), dtype), jnp.array([2, 0, 4]), new)
    assert filled.tolist() == [[3, 4], [0, 0], [1, 2], [0, 0]]
