from dataclasses import replace

import numpy as np
import pytest

from mhr.tasks import losses
from tests.kit import Bench, reference, relative_error, worst_error


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_the_combined_loss_is_the_papers(tiny, world, family):
    model, tokenizer = reference(tiny[family])
    import torch
    import torch.nn.functional as F

    bench = Bench(
        tiny[family],
        "nene:generate",
        {"nene.encoder": "joint", "nene.alpha": 0.7, "nene.order_share": 1.0},
    )
    examples = bench.examples(world[:4])

    def pooled(example, view):
        text = example.segments[view[0][0]].text
        return model.get_encoder()(**tokenizer(text, return_tensors="pt"))[0].mean(1)

    def cross_entropy(index):
        targets = [example.targets[index] for example in examples]
        inputs = [e.segments[t.attends[0]].text for e, t in zip(examples, targets, strict=True)]
        texts = [f"{target.prefix} {target.text}".strip() for target in targets]
        batch = tokenizer(inputs, text_target=texts, padding=True, return_tensors="pt")
        logits, labels = model(**batch).logits, batch["labels"].clone()
        labels[labels == tokenizer.pad_token_id] = -100
        prefix = len(tokenizer.tokenize(targets[0].prefix))
        labels[:, family == "bart" : (family == "bart") + prefix] = -100
        return F.cross_entropy(logits.mT, labels)

    def triplets(example):
        anchor, positive, *negatives = (pooled(example, view) for view in example.views if view)
        options = {"distance_function": lambda a, b: 1 - F.cosine_similarity(a, b), "margin": 1.0}
        each = [
            F.triplet_margin_with_distance_loss(anchor, positive, n, **options) for n in negatives
        ]
        return torch.stack(each).mean()

    order = torch.stack([triplets(example) for example in examples if example.views]).mean()
    expected = torch.stack([cross_entropy(0), cross_entropy(1), order])
    (expected @ torch.tensor([1.0, 0.7, 0.1])).backward()

    gradients, terms = bench.gradients(examples, (1, 8, 320, 160, 4))
    np.testing.assert_allclose(terms, expected.detach().numpy(), rtol=1e-5)
    assert worst_error(gradients, {n: p.grad.numpy() for n, p in model.named_parameters()}) < 1e-4


def test_a_targets_source_is_pooled_apart_from_other_examples(tiny, world):
    """The states here are the tokens' own numbers, so each mean is known."""
    bench = Bench(tiny["t5"], "nene:generate")
    examples = bench.examples(world[:3])
    examples[1] = replace(examples[1], targets=examples[1].targets[:1])
    ((_, batch),) = bench.update(examples, (1, 8, 320, 320, 4)).batches
    states = batch.source.tokens.reshape(1, -1, 1).astype(np.float32)
    pooled, present = losses.pool_source(batch, states, target=1)
    expected = []
    for example in (examples[0], examples[2]):
        segments = [example.segments[index] for index in example.targets[1].attends]
        windows = bench.tokenize.prompts.windows(segments)
        expected.append(np.concatenate([window.tokens for (window,) in windows]).mean())
    assert sorted(pooled[present][:, 0].tolist()) == pytest.approx(sorted(expected))


def test_centring_leaves_the_triplet_blind_to_what_the_views_share():
    views = np.float32([[1, 0], [1, 0], [-2, 0], [9, 9]])  # The last is absent.
    present = np.array([True, True, True, False])
    for shared, plain in ((0, 0.0), (100, 1.0)):
        moved = views + np.float32([0, shared])
        for vectors, expected in ((moved, plain), (losses.centred(moved, present), 0.0)):
            loss = losses.triplet_loss(vectors[0], vectors[1], vectors[2:], present[2:], 1.0)
            assert loss == pytest.approx(expected, abs=1e-3)


def test_triplet_loss_on_known_vectors():
    anchor, positive = np.float32([1, 0]), np.float32([0, 2])
    negatives = np.float32([[3, 0], [-1, 0]])  # Distances 0 and 2, against the positive's 1.
    for present, expected in {(1, 1): 0.75, (1, 0): 1.5, (0, 1): 0.0, (0, 0): 0.0}.items():
        loss = losses.triplet_loss(anchor, positive, negatives, np.array(present, bool), 0.5)
        assert loss == pytest.approx(expected)


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_bfloat16_follows_float32(tiny, world, family):
    exact, fast = (
        Bench(tiny[family], "nene:generate", {"model.dtype": d}) for d in ("float32", "bfloat16")
    )
    examples = exact.examples(world[:4])
    (expected, true_terms), (gradients, terms) = (
        bench.gradients(examples, (1, 8, 320, 160, 4)) for bench in (exact, fast)
    )
    assert relative_error(terms, true_terms) < 2e-3
    assert 1e-4 < worst_error(gradients, expected) < 0.08
