"""Independent calls of compiled code, side by side on a CPU.

XLA shares each operation among the cores, and most of a small model's are too short to gain by it.
Results never depend on which lane is faster.
"""

import collections
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import jax
from jax.sharding import Mesh

from mhr.models.backend import on_cpu

T = TypeVar("T")
LANES = 2  # It bears on the rounding, so it does not follow the number of cores.
_NAME = "mhr-lane"


def count(mesh: Mesh) -> int:
    """Devices that exchange arrays must be called in one order, and a lane does not split."""
    in_lane = threading.current_thread().name.startswith(_NAME)
    return LANES if on_cpu() and mesh.size == 1 and not in_lane else 1


def in_order(function: Callable[[Any], T], items: Sequence[Any], mesh: Mesh) -> Iterator[T]:
    """`map`, with at most one call for each lane ahead of the reader."""
    if count(mesh) == 1 or len(items) == 1:
        yield from map(function, items)
        return
    running: collections.deque[Future[T]] = collections.deque()
    with _pool(mesh) as pool:
        for item in items:
            if len(running) == LANES:
                yield running.popleft().result()
            running.append(pool.submit(lambda own: jax.block_until_ready(function(own)), item))
        while running:
            yield running.popleft().result()


def interleaved(streams: Iterable[Iterator[T]], mesh: Mesh) -> Iterator[T]:
    """The items of all the streams, as they come. No item may be None."""
    if count(mesh) == 1:
        yield from (item for stream in streams for item in stream)
        return
    waiting = collections.deque(streams)
    running: dict[Future[Any], Iterator[T]] = {}
    with _pool(mesh) as pool:
        while waiting or running:
            while waiting and len(running) < LANES:
                stream = waiting.popleft()
                running[pool.submit(next, stream, None)] = stream
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                stream = running.pop(future)
                if (item := future.result()) is not None:
                    waiting.appendleft(stream)
                    yield item


def _pool(mesh: Mesh) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(LANES, _NAME, jax.set_mesh, (mesh,))
