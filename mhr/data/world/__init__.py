"""A generated world of invented entities, which no pretrained model can have memorised."""

from mhr.data.world.graph import PREFIXES, World, build_world
from mhr.data.world.questions import load_records, with_passages

__all__ = ["PREFIXES", "World", "build_world", "load_records", "with_passages"]
