"""A TPU workload on GKE, through xpk. The cluster restarts it, and frees its chips when it ends."""

import logging
import shlex
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from mhr.errors import Interrupted, RunError, UserError
from mhr.launch import bundle, pods, shell
from mhr.launch.job import Job, check_exits

log = logging.getLogger(__name__)

TIMED_OUT, FAILED = 124, 125  # From `xpk workload list --wait-for-job-completion`.


def describe(job: Job) -> dict[str, Any]:
    contents, cluster = bundle.collect(job), _cluster(job)
    commands = [_create(job, cluster, "BUNDLE"), _wait(job, cluster), _logs(job)]
    return {"commands": list(map(shlex.join, commands)), **contents.describe()}


def run(job: Job) -> dict[str, Any]:
    shell.require("xpk", "gcloud", "kubectl")
    contents, cluster = bundle.collect(job), _cluster(job)
    delete = ["xpk", "workload", "delete", f"--workload={job.name}", *cluster]
    try:
        with tempfile.TemporaryDirectory() as stage:
            contents.stage(Path(stage))
            if shell.show(_create(job, cluster, stage)):
                raise RunError(f"xpk could not create {job.name}: see its messages above")
        log.info("For the log: %s --follow", shlex.join(_logs(job)))
        completed = _await_end(job, cluster)
    except KeyboardInterrupt:
        with shell.on_stop_signals(signal.SIG_IGN):
            if shell.show(delete):
                raise RunError(f"{job.name} may still run: try `{shlex.join(delete)}`") from None
        raise
    logs = shell.call(_logs(job)).stdout
    if not completed:
        sys.stderr.write(logs)
        check_exits(pods.exit_codes(logs))
        raise RunError(f"{job.name} failed: see `kubectl describe jobset {job.name}`")
    return pods.result(logs)


def _cluster(job: Job) -> list[str]:
    if not job.options.cluster and not job.options.dry_run:
        raise UserError("--platform=gke needs --cluster")
    return [f"--cluster={job.options.cluster or 'CLUSTER'}", *pods.location(job.options)]


def _create(job: Job, cluster: list[str], stage: str) -> list[str]:
    options = job.options
    return [
        *("xpk", "workload", "create", f"--workload={job.name}", *cluster),
        f"--tpu-type={options.tpu}",
        f"--base-docker-image={options.image or f'python:{bundle.PYTHON}'}",
        f"--script-dir={stage}",
        # xpk pastes this into YAML and a shell, and Kubernetes expands $(...) in it, so the user's
        # words stay in the script. `exec` lets xpk's SIGTERM reach the worker.
        f"--command=exec bash {bundle.FOLDER}/worker.sh",
        f"--max-restarts={options.max_restarts}",
        f"--restart-on-exit-codes={Interrupted.exit_code}",
        f"--termination-grace-period-seconds={options.grace_seconds}",
        *(["--spot"] if options.spot else []),
        *options.submit_flag,
    ]


def _wait(job: Job, cluster: list[str]) -> list[str]:
    return ["xpk", "workload", "list", f"--wait-for-job-completion={job.name}", *cluster]


def _logs(job: Job) -> list[str]:
    selector = f"--selector=xpk.google.com/workload={job.name}"
    return ["kubectl", "logs", selector, "--all-containers", "--tail=200", "--max-log-requests=999"]


def _await_end(job: Job, cluster: list[str]) -> bool:
    """Whether the workload completed. xpk fails until it is queued, and when the network drops."""
    for _ in range(40):
        while (code := shell.show(_wait(job, cluster))) == TIMED_OUT:
            pass
        if code in (0, FAILED):
            return code == 0
        time.sleep(job.options.poll_seconds)
    raise RunError(f"lost sight of {job.name}, which may still run: see `xpk workload list`")
