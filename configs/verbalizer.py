"""SPARQL into questions, learnt from single hops: what `qa.setting=sparql_nl` needs."""

from ml_collections import ConfigDict

from mhr.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.task = "verbalizer"
    return config
