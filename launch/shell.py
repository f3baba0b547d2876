"""Runs the platforms' tools, and fills in the shell scripts beside this file."""

import contextlib
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mhr.errors import RunError, UserError


def require(*tools: str) -> None:
    for tool in tools:
        if not shutil.which(tool):
            raise UserError(f"this platform needs `{tool}`, which is not on PATH")


def call(command: Sequence[str]) -> subprocess.CompletedProcess[str]:
    """Runs a tool and keeps its stdout. Its stderr is the user's to see."""
    return subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8", errors="replace")


def output(command: Sequence[str]) -> str:
    done = call(command)
    if done.returncode:
        raise RunError(f"`{shlex.join(command)}` failed with exit code {done.returncode}")
    return done.stdout


def show(command: Sequence[str]) -> int:
    """Runs a tool with all its output on stderr, since stdout is for the result."""
    return subprocess.run(command, stdout=sys.__stderr__).returncode


def script(template: str, /, **variables: str | float | Sequence[str]) -> str:
    """A script with its variables set at the top. Users' words reach a shell only this way."""
    shebang, body = Path(__file__).with_name(template).read_text().split("\n", 1)
    lines = [
        f"{name}=({shlex.join(value)})"
        if isinstance(value, list | tuple)
        else f"{name}={shlex.quote(str(value))}"
        for name, value in variables.items()
    ]
    return "\n".join([shebang, *lines, body])


def write(folder: Path, texts: Mapping[str, str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8", errors="surrogateescape")


@contextlib.contextmanager
def on_stop_signals(handler: Any) -> Iterator[None]:
    """Handles SIGINT and SIGTERM alike for a while. Only the main thread ever sees them."""
    main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if main else ()
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)
