"""NENE: ranks sentences and writes multi-hop questions.

`nene:paper` is the published recipe. `nene:generate` keeps its ranker and its losses, on the set
encoder and at the default's size.
"""

from ml_collections import ConfigDict

from mhr.configs import base


def get_config(variant: str = "") -> ConfigDict:
    config = base.get_config()
    config.task = "nene"
    config.decode.break_loops = True  # A small model can fall into a loop.
    if base.choose(variant, "paper", "generate") == "paper":
        config.seed = 10
        config.model.name = "lmqg/t5-base-squad-qg"
        config.train.update(learning_rate=1e-3, schedule="cosine_restarts")
        config.train.update(epochs=15.0, warmup=3 / 15)
        config.nene.update(shuffle="sentences", constrained=False)
        return config
    config.nene.update(encoder="set", cues=True)
    if variant == "generate":
        config.train.learning_rate = 1e-3
    else:
        config.nene.update(ranker="head", documents=False, order_loss="none")
    return config
