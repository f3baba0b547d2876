"""`mhr launch`: runs another verb on a TPU pod, GKE, Slurm or several local processes."""

import secrets
import signal
from typing import Any

from mhr.errors import UserError
from mhr.launch import gke, local, shell, slurm, tpu
from mhr.launch.job import Job, unfinished
from mhr.launch.options import resolve
from mhr.launch.presets import PRESETS, with_layout

LAUNCHERS = {"tpu": tpu, "gke": gke, "slurm": slurm, "local": local}


def launch(command: list[str], platform: str, **flags: Any) -> dict[str, Any]:
    """Runs `mhr COMMAND` on the platform and returns its result, or with `dry_run` what would run.

    `flags` are the fields of `mhr.launch.options.Options`.
    """
    options = resolve(platform, flags)
    if not command or command[0].startswith("-") or command[0] in ("launch", "mhr"):
        raise UserError("give the verb to launch after `--`, as in `-- train --config=demo ...`")
    if options.preset:
        command = with_layout(command, PRESETS[options.preset])
    job = Job(f"{options.name}-{secrets.token_hex(4)}", list(command), options)
    if options.dry_run:
        return {"platform": platform, "command": job.command, **LAUNCHERS[platform].describe(job)}
    try:
        # SIGTERM then unwinds as Ctrl-C does, through each launcher's clean-up.
        with shell.on_stop_signals(signal.default_int_handler):
            return LAUNCHERS[platform].run(job)
    except KeyboardInterrupt:
        raise unfinished("the launcher was stopped") from None
