"""A few minutes of NENE on the generated world, scored before and after."""

from ml_collections import ConfigDict

from mhr.configs import nene


def get_config() -> ConfigDict:
    config = nene.get_config()
    config.world.update(train=600, eval=48)
    config.train.update(steps=60, batch_size=8, eval_first=True)
    config.decode.max_new_tokens = 48
    return config
