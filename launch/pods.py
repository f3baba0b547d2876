"""What Cloud TPU and GKE share: where to run, and reading what the hosts print."""

import re
from typing import Any

from mhr.errors import UserError
from mhr.launch import shell
from mhr.launch.job import read_result
from mhr.launch.options import Options


def location(options: Options) -> list[str]:
    """The project and zone, fixed now so that a later `gcloud config set` cannot strand a job."""
    flags = []
    for name, setting in (("project", "core/project"), ("zone", "compute/zone")):
        value = getattr(options, name)
        if not value and options.dry_run:
            value = name.upper()
        value = value or shell.output(["gcloud", "config", "get", setting]).strip()
        if not value:
            raise UserError(f"give --{name}: gcloud has no default for it")
        flags.append(f"--{name}={value}")
    return flags


def exit_codes(text: str) -> list[int]:
    """From the line that xpk's wrapper and tpu_host.sh print for each host."""
    return [int(code) for code in re.findall(r"^EXIT_CODE=(\d+)$", text, re.MULTILINE)]


def result(text: str) -> dict[str, Any]:
    """From the lines that worker.sh marks."""
    return read_result("\n".join(re.findall(r"^mhr-stdout: (.*)$", text, re.MULTILINE)))
