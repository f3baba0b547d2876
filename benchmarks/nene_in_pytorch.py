"""NENE's published method as a `Seq2SeqTrainer`, to time mhr against.

It encodes as little as the method allows: the ranker's input serves as the positive too.
"""

import torch
import transformers

ALPHA, BETA, MARGIN = 1.0, 0.1, 1.0


def prepare(rows, tokenizer, collate):
    """A row's inputs are the generator's, the ranker's, the anchor and the negatives."""

    def tokenize(row):
        ranker, *views = row["more_inputs"]
        return {
            "generator": tokenizer(row["input"], text_target=row["target"]),
            "ranker": tokenizer(ranker, text_target=row["more_targets"][0]),
            "views": [tokenizer(view) for view in views],
        }

    def collate_all(batch):
        views = [view for row in batch for view in row["views"]]
        return {task: collate([row[task] for row in batch]) for task in ("generator", "ranker")} | {
            "views": tokenizer.pad(views, return_tensors="pt"),
            "counts": [len(row["views"]) for row in batch],
        }

    return list(map(tokenize, rows)), collate_all


def pool(states, inputs):
    mask = inputs["attention_mask"][..., None]
    return (states.float() * mask).sum(1) / mask.sum(1)


class NeneTrainer(transformers.Seq2SeqTrainer):
    def compute_loss(self, model, inputs, **_):
        asked, ranked = model(**inputs["generator"]), model(**inputs["ranker"])
        positives = pool(ranked.encoder_last_hidden_state, inputs["ranker"])
        with self.accelerator.autocast():
            states = model.get_encoder()(**inputs["views"]).last_hidden_state
        triplets = []
        views = pool(states, inputs["views"]).split(inputs["counts"])
        for positive, own in zip(positives, views, strict=True):
            near = torch.cosine_similarity(own[:1], positive[None])
            far = torch.cosine_similarity(own[:1], own[1:])
            triplets.append(torch.relu(far - near + MARGIN).mean())
        return asked.loss + ALPHA * ranked.loss + BETA * torch.stack(triplets).mean()
