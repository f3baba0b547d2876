"""Multi-answer QA. `qa:paper` is Jiang et al.'s closed book, and `qa:rag` their oracle book.
`qa:evidence` also selects the sentences that support its answer."""

from ml_collections import ConfigDict

from mhr.configs import base


def get_config(variant: str = "") -> ConfigDict:
    config = base.get_config()
    base.choose(variant, "paper", "rag", "prompts", "evidence")
    config.train.epochs = 1.0
    if variant == "paper":
        config.model.name = "allenai/unifiedqa-t5-11b"
        config.data.context = "none"
        config.qa.format = "unifiedqa"
        config.train.update(steps=100_000, optimizer="adafactor", learning_rate=1e-3)
        config.train.update(schedule="constant", warmup=0.0, weight_decay=0.0, clip=0.0)
        config.train.update(eval_every=5000, remat=True)
        config.checkpoint.every = 1000
        config.mesh.fsdp = -1
    if variant == "rag":
        config.model.name = "facebook/rag-sequence-base"
        config.data.context = "pseudo_gold"
        config.qa.format = "rag"
        config.train.update(epochs=10.0, batch_size=4, learning_rate=3e-5, schedule="linear")
        config.train.update(warmup=500.0, weight_decay=0.001, clip=0.1, label_smoothing=0.1)
        config.checkpoint.every = 2000
    if variant == "evidence":
        config.qa.evidence = True
        config.data.context = "all"  # So that the head meets paragraphs that do not matter.
    config.qa.prompts = variant == "prompts"  # Table 5's model.
    return config
