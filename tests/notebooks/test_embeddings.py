import dataclasses
import random

import numpy as np
import pytest

from mhr.config import override
from mhr.errors import UserError
from mhr.evaluation.embeddings import embed_views
from tests.kit import Bench, reference


@pytest.fixture(scope="module", params=["joint", "set"])
def made(request, tiny, world):
    bench = Bench(
        tiny["t5"], "nene:generate", {"nene.encoder": request.param, "nene.order_share": 1.0}
    )
    unlabelled = dataclasses.replace(world[3], supporting=())
    without_loss = override(bench.config, {"nene.order_loss": "none"})
    return bench, embed_views(without_loss, bench.model, [unlabelled, *world[:3]])


def test_the_distances_give_the_order_loss_of_training(made, world):
    bench, embedded = made
    assert embedded.ids == [record.id for record in world[:3]]
    positive, *negatives = embedded.distances().values()
    expected = np.maximum(positive - negatives + bench.config.nene.margin, 0).mean()
    examples = [bench.task.example(record, random.Random(record.id)) for record in world[:3]]
    _, terms = bench.gradients(examples, (1, 8, 512, 512, 3))
    assert terms[list(bench.task.terms).index("order")] == pytest.approx(expected, abs=1e-5)


def test_an_anchor_is_pytorchs_mean_state_of_its_text(made, tiny):
    _, embedded = made
    model, tokenizer = reference(tiny["t5"])
    for texts, vectors in zip(embedded.texts, embedded.vectors, strict=True):
        states = model.encoder(**tokenizer(texts["anchor"], return_tensors="pt"))[0]
        np.testing.assert_allclose(vectors[0], states[0].mean(0).detach(), atol=1e-4)


def test_records_without_views_are_refused(made, world):
    bench, _ = made
    record = dataclasses.replace(world[0], supporting=world[0].supporting[:1])
    with pytest.raises(UserError, match="two supporting facts"):
        embed_views(bench.config, bench.model, [record])
