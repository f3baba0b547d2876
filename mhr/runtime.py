"""Sets up the process: the allocator, the compilation cache, and the other hosts of a job."""

import contextlib
import ctypes
import functools
import logging
import mmap
import os
import platform
import re
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils

from mhr.errors import RunError, UserError

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
# The default order of operations holds more arrays at once, and the default vectors are half as
# wide as AVX-512's. Both cost time.
_CPU_FLAGS = (
    "--xla_cpu_scheduler_type=CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED --xla_cpu_prefer_vector_width=512"
)
_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")

compilations: list[str] = []
"""The name of each function that was compiled, or read from the cache, in this process."""


@functools.cache
def start() -> None:
    """Call before anything else touches a device."""
    os.environ["XLA_FLAGS"] = f"{_CPU_FLAGS} {os.environ.get('XLA_FLAGS', '')}"
    _join_hosts()
    _cache_compilations()
    if not is_leader():
        logging.getLogger("mhr").setLevel(logging.WARNING)
    if jax.default_backend() == "cpu" and platform.libc_ver()[0] == "glibc":
        _tune_allocator()


def _tune_allocator() -> None:
    """glibc would hand each step's scratch memory back, and fault it in again in small pages."""
    libc = ctypes.CDLL(None)
    for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1)):
        libc.mallopt(option, value)
    # The heap grows by addresses only, which are marked for huge pages and then left to be used.
    libc.malloc.restype = ctypes.c_void_p
    size = ctypes.c_size_t(min(psutil.virtual_memory().total // 2, 2**34))
    if address := libc.malloc(size):
        libc.madvise(ctypes.c_void_p(address - address % mmap.PAGESIZE), size, mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(address))


def _join_hosts() -> None:
    """The launchers set these variables; docs/pods.md lists them."""
    env = os.environ
    options: dict[str, Any] = {"heartbeat_timeout_seconds": int(env.get("MHR_HEARTBEAT", 100))}
    if address := env.get("MHR_COORDINATOR"):
        devices = env.get("MHR_LOCAL_DEVICE_IDS")
        options |= {
            "coordinator_address": address,
            "num_processes": int(env["MHR_PROCESS_COUNT"]),
            "process_id": int(env["MHR_PROCESS_ID"]),
            "local_device_ids": [int(n) for n in devices.split(",")] if devices else None,
            "cluster_detection_method": "deactivate",
            "coordinator_bind_address": address if address.startswith(_LOOPBACK) else None,
        }
    if (address or env.get("MHR_DISTRIBUTED") == "auto") and not jax.distributed.is_initialized():
        jax.distributed.initialize(**options)


def _cache_compilations() -> None:
    if not jax.config.jax_compilation_cache_dir:
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        jax.config.update("jax_compilation_cache_dir", str(Path(home, "mhr", "compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    show = warnings.showwarning

    def drop_broken(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        """A kill can leave half an entry, which JAX would skip for ever and never replace."""
        broken = re.match(
            r"Error reading persistent compilation cache entry for '(\w+)", f"{message}"
        )
        if not broken:
            return show(message, *args, **kwargs)
        for entry in Path(jax.config.jax_compilation_cache_dir).glob(f"{broken[1]}-*"):
            entry.unlink(missing_ok=True)
        return None

    def count(event: str, duration_secs: float, **details: Any) -> None:
        if event.endswith("backend_compile_duration"):
            compilations.append(details.get("fun_name", ""))

    warnings.showwarning = drop_broken
    jax.monitoring.register_event_duration_secs_listener(count)


def is_leader() -> bool:
    """Whether this is the one host that writes."""
    return jax.process_index() == 0


def on_leader(action: Callable[[], Any]) -> Any:
    """Runs `action` on one host, and gives every host its result or its error."""
    if jax.process_count() == 1:
        return action()
    import pickle

    outcome: Any = None
    if is_leader():
        try:
            outcome = action()
        except (UserError, RunError, OSError) as error:
            outcome = error
    data = np.frombuffer(pickle.dumps(outcome), np.uint8)
    with jax.set_mesh(None):
        size = multihost_utils.broadcast_one_to_all(np.int32(len(data)))
        data = multihost_utils.broadcast_one_to_all(np.resize(data, size))
    outcome = pickle.loads(data.astype(np.uint8).tobytes())
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def on_any_host(fact: bool) -> bool:
    if jax.process_count() == 1:
        return fact
    with jax.set_mesh(None):
        return bool(multihost_utils.process_allgather(np.bool_(fact)).any())


@contextlib.contextmanager
def stop_signal() -> Iterator[Callable[[int], bool]]:
    """Yields a function that says whether SIGTERM asks the job to stop after this step. Every host
    gets the same answer."""
    if jax.distributed.is_initialized():  # JAX has taken the signal over.
        yield multihost_utils.reached_preemption_sync_point
        return
    received = threading.Event()
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, lambda *_: received.set())
            stack.callback(signal.signal, signal.SIGTERM, previous)
        yield lambda step: received.is_set()
