"""Progress on stderr: a bar on a terminal, and a line now and then in a log."""

import contextlib
import datetime
import logging
import sys
import time
from collections.abc import Callable, Iterator

LOG_SECONDS = 30

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def bar(title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields a function that takes how much more is done, and optionally a note to show."""
    began = logged = time.monotonic()
    count, latest = float(done), ""
    with _display(title, total, done) as show:

        def advance(amount: float, note: str = "") -> None:
            nonlocal count, logged, latest
            count, latest, now = count + amount, note or latest, time.monotonic()
            rate = (count - done) / max(now - began, 1e-9)
            left = datetime.timedelta(seconds=round(max(total - count, 0) / rate)) if rate else "?"
            status = f"{count:.0f}/{total}, {rate:.3g}/s, {left} left {latest}"
            if show:
                show(count, status)
            elif now - logged > LOG_SECONDS:
                logged = now
                _log.info("%s: %s", title, status)

        yield advance


@contextlib.contextmanager
def _display(title: str, total: int, done: int) -> Iterator[Callable[[float, str], None] | None]:
    if not (total and sys.stderr.isatty() and _log.isEnabledFor(logging.INFO)):
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress

    columns = (title, BarColumn(), "{task.description}")
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as display:
        task = display.add_task("", total=total, completed=done)
        yield lambda count, status: display.update(task, completed=count, description=status)
