import jax
import numpy as np
import pytest

from mhr.config import load_config
from mhr.data.contexts import apply_context
from mhr.data.sources import load_records
from mhr.models.dropout import NO_DROPOUT
from mhr.models.seq2seq import bind
from mhr.tasks import losses
from mhr.tasks.examples import Example, Prompt, Segment, Target
from tests.kit import FULL, Bench, reference, reference_texts, relative_error, worst_error

PUBLISHED = ["google-t5/t5-small", "google/flan-t5-small", "facebook/bart-base"]


@pytest.fixture(scope="module")
def hotpot(real_data):
    config = load_config("qa")
    records = load_records(real_data / "hotpotqa/dev.json", config, "eval")
    return apply_context(records, "sentences", config)


def passage(record):
    return " ".join(paragraph.text for paragraph in record.paragraphs)


def oracle(model, encoded, smoothing):
    """PyTorch's logits for the first example, its loss and its gradients."""
    import torch

    model.zero_grad()
    logits, labels = model(**encoded).logits, encoded["labels"]
    loss = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), labels.flatten(), label_smoothing=smoothing
    )
    loss.backward()
    gradients = {name: p.grad.numpy().copy() for name, p in model.named_parameters()}
    return logits[0, labels[0] != -100].detach().numpy(), loss.item(), gradients


def check_logits_loss_and_gradients(name, batches, smoothing=0.0):
    """Each weight's gradient is within 1e-4. On a batch where PyTorch's own float32 is about that
    far from its float64 or further, as with t5-small, the bound is three times that distance."""
    model, tokenizer = reference(name)
    bench = Bench(name, overrides={"train.label_smoothing": smoothing}, stock=True)
    shape = (1, 3, 256, 128, 4)

    @jax.jit
    def forward(weights, batch):
        ours = bind(bench.arch, weights)
        return losses.decode(ours, batch, losses.encode(ours, batch, NO_DROPOUT), NO_DROPOUT)

    for records in batches:
        inputs, targets = list(map(passage, records)), [record.question for record in records]
        encoded = tokenizer(inputs, text_target=targets, padding=True, return_tensors="pt")
        encoded["labels"][encoded["labels"] == tokenizer.pad_token_id] = -100
        true_logits, true_loss, true_gradients = oracle(model.float(), encoded, smoothing)
        examples = [
            Example("", "", (Segment(text),), (Target("gen", target),))
            for text, target in zip(inputs, targets, strict=True)
        ]
        gradients, terms = bench.gradients(examples, shape)
        logits = forward(bench.weights, bench.update(examples[:1], shape).batches[0])
        errors = [
            relative_error(np.asarray(logits)[0, : len(true_logits)], true_logits),
            relative_error(terms[0], true_loss),
        ]
        worst, noise = worst_error(gradients, true_gradients), 0.0
        if worst >= 1e-4:
            noise = worst_error(true_gradients, oracle(model.double(), encoded, smoothing)[2])
        print(name, "logits, loss, gradient, PyTorch's own:", *errors, worst, noise)
        assert max(errors) < 1e-4
        assert worst < max(1e-4, 3 * noise)


def share_of_same_texts(name, prompts, beams, limit, no_repeat=0):
    options = {"num_beams": beams, "max_new_tokens": limit, "no_repeat_ngram_size": no_repeat}
    expected = reference_texts(name, prompts, **options)
    keys = {"decode.beams": beams, "decode.batch_size": 8, "decode.no_repeat": no_repeat}
    bench = Bench(name, overrides=keys, stock=True)
    texts = bench.generate(limit)([Prompt((Segment("", (text,)),)) for text in prompts], "")
    assert len(set(expected)) > 1
    same = sum(a == b for a, b in zip(texts, expected, strict=True))
    print(name, f"{beams} beams: {same} of {len(prompts)} the same")
    return same / len(prompts)


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_tiny_models_with_label_smoothing(tiny, world, family):
    check_logits_loss_and_gradients(tiny[family], [world[:3]], smoothing=0.1)


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_logits_loss_and_gradients(hotpot, name):
    # The short form takes the batch on which float32 is steadiest, so that any CPU agrees.
    starts = (0, 3, 6) if FULL else (3 if name == "google-t5/t5-small" else 6,)
    check_logits_loss_and_gradients(name, [hotpot[at : at + 3] for at in starts])


@pytest.mark.parametrize("beams", [1, 4])
def test_outputs_longer_than_the_first_cache(tiny, world, beams):
    assert share_of_same_texts(tiny["t5"], list(map(passage, world[:11])), beams, 70) == 1


def test_banned_repeats(tiny, world):
    prompts = list(map(passage, world[:11]))
    assert reference_texts(tiny["t5"], prompts, num_beams=2, max_new_tokens=30) != reference_texts(
        tiny["t5"], prompts, num_beams=2, max_new_tokens=30, no_repeat_ngram_size=3
    )
    assert share_of_same_texts(tiny["t5"], prompts, 2, 30, no_repeat=3) == 1


@pytest.mark.parametrize("beams", [1, 4] if FULL else [4])
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_texts(hotpot, name, beams):
    records = sorted(hotpot[: 200 if FULL else 12], key=lambda record: len(passage(record)))
    prompts = [f"question: {record.question} context: {passage(record)}" for record in records]
    assert share_of_same_texts(name, prompts, beams, 24) >= 0.99
