"""Estimates of the memory that training takes on one device."""

import math

import jax
from jax.sharding import Mesh

from mhr.models.architecture import Architecture
from mhr.models.seq2seq import weight_specs

CPU_TOKENS = 3200
"""On a CPU a larger micro-batch is no faster."""
LANE_TOKENS = 2 * CPU_TOKENS
"""A micro-batch that one huge example has grown past this does not run beside another."""
STATE_BYTES = 4 + 8 + 8 + 2
"""A weight, AdamW's two moments, a gradient and its running sum, and the rounded copy."""


def parameter_count(arch: Architecture) -> int:
    return sum(math.prod(spec.shape) for spec in weight_specs(arch).values())


def bytes_per_token(arch: Architecture, tensor: int, length: int) -> float:
    """What the backward pass keeps of a token in a row of `length`, on the safe side."""
    inner = arch.heads * arch.head_width
    hidden = arch.mlp_width * (3 if arch.gated else 2)
    block = 16 * arch.width + (12 * inner + 5 * hidden + 8 * arch.heads * length) / tensor
    layers = max(arch.encoder_layers, arch.decoder_layers * 1.5)
    kept = layers * 4 * arch.width + 2 * block if arch.remat else layers * block
    return kept * (2 if arch.dtype == "float32" else 1) + 4 * arch.vocabulary / tensor


def token_budget(arch: Architecture, mesh: Mesh, length: int, capacity: float = 0) -> int:
    """How many tokens of a micro-batch fit on a device of `capacity` bytes, by default this one."""
    capacity = capacity or (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)
    if not capacity:
        return CPU_TOKENS
    state = STATE_BYTES * parameter_count(arch) / (mesh.shape["fsdp"] * mesh.shape["tensor"])
    free = 0.8 * capacity - state
    return max(int(free / bytes_per_token(arch, mesh.shape["tensor"], length)), 1)
