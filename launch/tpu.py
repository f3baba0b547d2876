"""A Cloud TPU pod: queue for it, set up every host, run, delete it, and go again if preempted."""

import dataclasses
import json
import logging
import math
import shlex
import shutil
import signal
import tempfile
import time
from pathlib import Path
from typing import Any

from mhr.errors import Interrupted, RunError, UserError
from mhr.launch import bundle, pods, shell
from mhr.launch.job import Job, check_exits, unfinished

log = logging.getLogger(__name__)

RUNTIMES = {
    "v2": "tpu-ubuntu2204-base",
    "v3": "tpu-ubuntu2204-base",
    "v4": "tpu-ubuntu2204-base",
    "v5litepod": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
# The same for every launch, since a run records its files' paths and resumes only if they match.
FOLDER = "/var/tmp/mhr"
PREEMPTED = ("SUSPENDING", "SUSPENDED")
GONE = ("DELETING", "ABSENT")


class Preempted(Exception):
    """This pod is lost, and another can go on from the last checkpoint."""


@dataclasses.dataclass(frozen=True)
class Pod:
    """One queued resource and its node, which share a name, as the commands that act on them."""

    job: Job
    name: str
    location: list[str]

    def gcloud(self, *words: str) -> list[str]:
        return ["gcloud", "compute", "tpus", *words, *self.location, "--quiet"]

    def create(self, watchdog: Path) -> list[str]:
        options = self.job.options
        return self.gcloud(
            "queued-resources",
            "create",
            self.name,
            f"--node-id={self.name}",
            f"--accelerator-type={options.tpu}",
            f"--runtime-version={_runtime(self.job)}",
            f"--metadata-from-file=startup-script={watchdog}",
            *(["--spot"] if options.spot else []),
            *options.submit_flag,
        )

    def upload(self, archive: Path) -> list[str]:
        target = f"{self.name}:{FOLDER}.tar.gz"
        return self.gcloud("tpu-vm", "scp", str(archive), target, "--worker=all")

    def ssh(self, command: str) -> list[str]:
        alive = "--ssh-flag=-oServerAliveInterval=30"  # A preempted host closes no connection.
        return self.gcloud(
            "tpu-vm", "ssh", self.name, "--worker=all", alive, f"--command={command}"
        )

    def unpack(self) -> list[str]:
        return self.ssh(f"mkdir -p {FOLDER} && tar -xzf {FOLDER}.tar.gz -C {FOLDER}")

    def host(self, action: str) -> list[str]:
        return self.ssh(f"bash {FOLDER}/{bundle.FOLDER}/tpu_host.sh {action}")

    def delete(self) -> list[str]:
        return self.gcloud("queued-resources", "delete", self.name, "--force")

    def watchdog(self) -> str:
        return shell.script(
            "tpu_watchdog.sh",
            folder=FOLDER,
            idle_seconds=math.ceil(60 * self.job.options.idle_minutes),
            delete_self=_on_a_host([*self.delete(), "--async"]),
        )


def describe(job: Job) -> dict[str, Any]:
    contents, pod = _prepare(job)
    commands = [
        pod.create(Path("watchdog.sh")),
        pod.upload(Path("bundle.tar.gz")),
        pod.unpack(),
        *map(pod.host, ("start", "follow", "result")),
        pod.delete(),
    ]
    return {
        "commands": list(map(shlex.join, commands)),
        **contents.describe(),
        "watchdog.sh": pod.watchdog(),
    }


def run(job: Job) -> dict[str, Any]:
    shell.require("gcloud")
    contents, first = _prepare(job)
    if _state(first) == "UNKNOWN":
        raise UserError(
            "gcloud cannot list this project's TPUs in this zone: see its message above"
        )
    with tempfile.TemporaryDirectory() as temporary:
        # Packed once, so that edits made meanwhile do not reach a restarted job.
        stage = Path(temporary, "bundle")
        contents.stage(stage)
        archive = Path(shutil.make_archive(str(stage), "gztar", stage))
        for attempt in range(job.options.max_restarts + 1):
            pod = dataclasses.replace(first, name=f"{job.name}-{attempt}")
            try:
                return _attempt(pod, archive)
            except Preempted:
                log.info("%s was preempted.", pod.name)
            finally:
                _delete(pod)
    raise unfinished(f"preempted again after --max_restarts={job.options.max_restarts}")


def _on_a_host(command: list[str]) -> list[str]:
    """A host's gcloud may be older than the general release of queued resources."""
    return ["gcloud", "alpha", *command[1:]]


def _runtime(job: Job) -> str:
    runtime = job.options.runtime or RUNTIMES.get(job.options.tpu.partition("-")[0])
    if not runtime:
        raise UserError(
            f"--tpu={job.options.tpu} is not a type such as v6e-16 (of {', '.join(RUNTIMES)}); "
            "later TPUs need --platform=gke"
        )
    return runtime


def _prepare(job: Job) -> tuple[bundle.Bundle, Pod]:
    _runtime(job)
    for flag in job.options.submit_flag:
        if flag.startswith(("--metadata-from-file", "--node-", "--zone", "--project")):
            raise UserError(f"--submit_flag={flag} would keep the pod from being deleted")
    contents = bundle.collect(job)
    pod = Pod(job, f"{job.name}-0", pods.location(job.options))
    contents.scripts["tpu_host.sh"] = shell.script(
        "tpu_host.sh",
        reach_api=_on_a_host(pod.gcloud("queued-resources", "list", "--limit=1")),
        grace_seconds=job.options.grace_seconds,
    )
    return contents, pod


def _attempt(pod: Pod, archive: Path) -> dict[str, Any]:
    shell.write(archive.parent, {"watchdog.sh": pod.watchdog()})
    shell.output(pod.create(archive.with_name("watchdog.sh")))
    log.info("Waiting for %s (%s).", pod.name, pod.job.options.tpu)
    while _usable_state(pod) != "ACTIVE":
        time.sleep(pod.job.options.poll_seconds)
    try:
        shell.output(pod.upload(archive))
        shell.output(pod.unpack())
        _run_workers(pod)
        return pods.result(shell.output(pod.host("result")))
    except Interrupted:
        raise Preempted from None
    except RunError:
        # A preemption first shows as a crash or a lost connection, and only then in the state.
        time.sleep(2 * pod.job.options.poll_seconds)
        _usable_state(pod)
        raise


def _run_workers(pod: Pod) -> None:
    try:
        shell.output(pod.host("start"))
        while True:
            done = shell.call(pod.host("follow"))
            if done.returncode == 0 and (codes := pods.exit_codes(done.stdout)):
                break
            time.sleep(pod.job.options.poll_seconds)
            _usable_state(pod)
    except KeyboardInterrupt:
        log.info("Letting the workers save. Interrupt again to delete the pod at once.")
        shell.call(pod.host("stop"))
        raise
    check_exits(codes)


def _state(pod: Pod) -> str:
    """Unlike `describe`, `list` tells a pod that is gone from a network that is down."""
    done = shell.call(pod.gcloud("queued-resources", "list", "--format=json"))
    if done.returncode:
        return "UNKNOWN"
    mine = [entry for entry in json.loads(done.stdout) if entry["name"].endswith(f"/{pod.name}")]
    return mine[0]["state"]["state"] if mine else "ABSENT"


def _usable_state(pod: Pod) -> str:
    state = _state(pod)
    if state in PREEMPTED:
        raise Preempted
    if state in GONE:
        raise RunError(
            f"{pod.name} was deleted, by hand or by itself when idle: see the run folder"
        )
    if state == "FAILED":
        shell.show(pod.gcloud("queued-resources", "describe", pod.name, "--format=yaml(state)"))
        raise RunError(f"Google Cloud could not provide {pod.name}: see its state above")
    return state


def _delete(pod: Pod) -> None:
    """Deletes the pod, even if `create` seemed to fail. One that is changing state refuses."""
    for _ in range(40):
        with shell.on_stop_signals(signal.SIG_IGN):
            if _state(pod) in GONE:
                return
            log.info("Deleting %s.", pod.name)
            if shell.show(pod.delete()) == 0:
                return
        time.sleep(pod.job.options.poll_seconds)
    raise RunError(f"could not delete {pod.name}: run `{shlex.join(pod.delete())}`")
