"""Dropout from a counter hash, which fuses into its neighbours where Threefry does not."""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def _mix(x: Array, salt: Array | int = 0) -> Array:
    """Two rounds of multiply and xorshift on uint32. The high bits are the good ones."""
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    return (x ^ (x >> 15) ^ salt) * np.uint32(0x846CA68B)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dropout:
    """A mask is a pure function of the key and the array's shape, whatever the sharding."""

    rate: float = field(default=0.0, metadata={"static": True})
    key: Array | None = None  # A uint32 scalar.

    def fork(self, index: Array | int) -> "Dropout":
        """An independent stream for each index."""
        if self.key is None:
            return self
        return replace(self, key=_mix(self.key + np.uint32(0x9E3779B9) * jnp.uint32(index + 1)))

    def keep(self, shape: tuple[int, ...]) -> Array:
        places, stride = jnp.uint32(0), 1
        for axis in reversed(range(len(shape))):
            places += jax.lax.broadcasted_iota(jnp.uint32, shape, axis) * np.uint32(stride)
            stride = stride * shape[axis] % 2**32
        return self.keep_at(places)

    def keep_at(self, places: Array) -> Array:
        """Whether each of these places in the flattened array is kept."""
        assert self.key is not None
        return _mix(self.key + places, self.key) >= np.uint32(self.rate * 2**32)

    def __call__(self, x: Array) -> Array:
        if not self.rate:
            return x
        return jnp.where(self.keep(x.shape), x * (1 / (1 - self.rate)), 0)


NO_DROPOUT = Dropout()
