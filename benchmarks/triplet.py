"""Why the triplet loss hardly moves: `python triplet.py RECORDS [MODEL]`.

It pools the four views of 100 records as training does, for each encoder, and prints the anchor's
distances as the paper takes them and as `nene.centred` does.
"""

import argparse

import numpy as np

from mhr.commands.inputs import load_inputs
from mhr.config import load_config
from mhr.evaluation.embeddings import embed_views
from mhr.tasks import losses
from mhr.training.saved import open_model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", help="a dataset file with supporting facts")
    parser.add_argument("model", nargs="?", default="google/flan-t5-small")
    flags = parser.parse_args()

    print(
        "| Encoder | Views | Shared | d(A, P) | d(A, easy) | d(A, hard) | Loss |\n"
        + "|---" * 7
        + "|"
    )
    for encoder in ("joint", "set"):
        keys = {"data.eval": flags.records, "data.eval_limit": 100, "nene.encoder": encoder}
        config = load_config("nene:generate", keys)
        records = load_inputs(config, ["eval"])[0].eval
        embedded = embed_views(config, open_model(flags.model), records)
        present = np.ones(embedded.vectors.shape[:2], bool)
        centred = np.asarray(losses.centred(embedded.vectors, present))
        shared = 1 - np.square(centred).sum() / np.square(embedded.vectors).sum()
        for name, vectors in (("plain", embedded.vectors), ("centred", centred)):
            distances = embedded._replace(vectors=vectors).distances().values()
            views = vectors[:, 0], vectors[:, 1], vectors[:, 2:], present[:, 2:]
            figures = [*distances, losses.triplet_loss(*views, config.nene.margin)]
            cells = " | ".join(f"{np.mean(each):.2f}" for each in figures)
            print(f"| {encoder} | {name} | {shared * (name == 'plain'):.0%} | {cells} |")


if __name__ == "__main__":
    main()
