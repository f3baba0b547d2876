"""Stands in for gcloud, xpk and kubectl, by the name that it is called under.

Every call is recorded. A host is a folder and a set of real processes, so the launcher's scripts
do run. Only flags that were found in the source of gcloud and xpk are accepted.
Files in $CLOUD steer it: `QUEUE` lists the states of a new pod, `OFFLINE` holds a number of calls
to fail, and `REFUSE` names a command to fail. With `WATCHDOG` the startup script runs, and its
sleeps pass quickly once that file has text.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

CLOUD = Path(os.environ["CLOUD"])
HOSTS = (0, 1)
DETACHED = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "start_new_session": True}
QUICK_SLEEP = """sleep() {
  until command sleep 0.05; [[ -s $CLOUD/WATCHDOG ]]; do :; done
  echo "$1" >>"$CLOUD/slept"
}
"""
GCLOUD, XPK = "project zone quiet ", "cluster project zone "
FLAGS = {
    "config get": "",
    "queued-resources create": GCLOUD
    + "node-id accelerator-type runtime-version metadata-from-file spot reserved",
    "queued-resources list": GCLOUD + "format limit",
    "queued-resources describe": GCLOUD + "format",
    "queued-resources delete": GCLOUD + "force async",
    "tpu-vm scp": GCLOUD + "worker",
    "tpu-vm ssh": GCLOUD + "worker command ssh-flag",
    "workload create": XPK + "workload tpu-type base-docker-image script-dir command spot storage "
    "max-restarts restart-on-exit-codes termination-grace-period-seconds",
    "workload list": XPK + "wait-for-job-completion",
    "workload delete": XPK + "workload",
    "logs": "selector all-containers tail max-log-requests",
}


def control(name, default=""):
    return (CLOUD / name).read_text() if (CLOUD / name).exists() else default


def on_host(pod, host, command, **streams):
    root = CLOUD / "hosts" / pod / str(host)
    root.mkdir(parents=True, exist_ok=True)
    env = os.environ | {"TPU_WORKER_ID": str(host), "HOST_OF": str(root.parent)}
    command = command.replace("/var/tmp/", f"{root}/")
    return subprocess.Popen(["bash", "-c", command], cwd=root, env=env, **streams)


def power_off(folder):
    """Kills the processes that run on the hosts below `folder`, and no others."""
    for environ in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            pid = int(environ.parent.name)
            if f"HOST_OF={folder}".encode() in environ.read_bytes() and pid != os.getpid():
                os.kill(pid, signal.SIGKILL)


def gcloud(action, names, flags):
    if action == "config get":
        return print({"core/project": "lab", "compute/zone": "us-east5-b"}[names[0]])
    if action == "queued-resources list":
        listing = []
        for pod in (CLOUD / "pods").iterdir():
            state, *later = pod.read_text().split()
            if later:
                pod.write_text(" ".join(later))
            name = f"projects/lab/locations/{flags['zone']}/queuedResources/{pod.name}"
            listing.append({"name": name, "state": {"state": state}})
        return print(json.dumps(listing))
    name, _, target = names[-1].partition(":")
    pod = CLOUD / "pods" / name
    if action == "queued-resources create":
        assert flags["node-id"] == name and not pod.exists()
        pod.write_text(control("QUEUE", "WAITING_FOR_RESOURCES PROVISIONING ACTIVE"))
        key, _, path = flags["metadata-from-file"].partition("=")
        assert key == "startup-script"
        if (CLOUD / "WATCHDOG").exists():
            for host in HOSTS:
                on_host(name, host, QUICK_SLEEP + Path(path).read_text(), **DETACHED)
        return 0
    if not pod.exists():
        return "NOT_FOUND"
    if action == "queued-resources describe":
        return print("state:", pod.read_text())
    if action == "queued-resources delete":
        assert "force" in flags
        pod.unlink()
        return power_off(CLOUD / "hosts" / name)
    if pod.read_text() != "ACTIVE":
        return "This TPU has terminal state PREEMPTED"
    assert flags["worker"] == "all"
    command = f"cp '{names[0]}' {target}" if action == "tpu-vm scp" else flags["command"]
    # gcloud runs a command again when its connection drops, and exits with the first bad status.
    for _ in range(2 if command.endswith("start") else 1):
        codes = [process.wait() for process in [on_host(name, host, command) for host in HOSTS]]
    return next((code if code > 0 else 255 for code in codes if code), 0)


def xpk(action, flags):
    print("[XPK] Starting xpk")
    if action == "workload create":
        assert re.fullmatch(r"[a-z]([-a-z0-9]{0,26}[a-z0-9])?", flags["workload"])
        assert re.fullmatch(r"[\w ./]+", flags["command"])  # xpk pastes it into YAML, unquoted.
        shutil.copytree(flags["script-dir"], CLOUD / "image")
        subprocess.Popen(
            [sys.argv[0], "--jobset", json.dumps(flags)],
            env=os.environ | {"HOST_OF": str(CLOUD / "hosts")},
            **DETACHED,
        )
        return 0
    if action == "workload delete":
        (CLOUD / "DELETED").touch()
    while not control("END"):
        time.sleep(0.05)
    return 125 if action == "workload list" and control("END") != "Completed" else 0


def jobset(flags):
    """The cluster's part, under the failure policy that xpk writes."""
    restartable = {42, *range(127, 256), int(flags["restart-on-exit-codes"])}
    # As in xpk's container: the command runs in a subshell, which is sent any SIGTERM.
    wrapper = (
        f"trap 'kill $!' TERM; ({flags['command']}) & while kill -0 $! 2>/dev/null; "
        "do sleep 0.05; done; wait $!; code=$?; echo EXIT_CODE=$code; exit $code"
    )
    for attempt in range(int(flags["max-restarts"]) + 1):
        name, containers = f"{flags['workload']}-{attempt}", []
        for host in HOSTS:
            shutil.copytree(CLOUD / "image", CLOUD / "hosts" / name / str(host))
            with (CLOUD / f"{host}.log").open("w") as log:
                containers.append(on_host(name, host, wrapper, stdout=log, stderr=log))
        while any(container.poll() is None for container in containers):
            if (CLOUD / "PREEMPT").exists() or (CLOUD / "DELETED").exists():
                (CLOUD / "PREEMPT").unlink(missing_ok=True)
                for container in containers:
                    container.terminate()
                for container in containers:
                    container.wait(int(flags["termination-grace-period-seconds"]))
            time.sleep(0.05)
        failures = {container.returncode for container in containers} - {0}
        if not failures or failures - restartable or (CLOUD / "DELETED").exists():
            break
    (CLOUD / "END").write_text("Failed" if failures else "Completed")


def main(tool, words):
    if words[0] == "--jobset":
        return jobset(json.loads(words[1]))
    flags = dict(word[2:].partition("=")[::2] for word in words if word.startswith("--"))
    plain = [w for w in words if not w.startswith("--") and w not in ("alpha", "compute", "tpus")]
    action, names = " ".join(plain[:2]), plain[2:]
    assert set(flags) <= set(FLAGS[action].split()), words
    by = "host" if "HOST_OF" in os.environ else "launcher"
    with (CLOUD / "calls.jsonl").open("a") as calls:
        print(json.dumps({"action": action, "names": names, "by": by, **flags}), file=calls)
    if control("REFUSE") == f"{by} {action}":
        return "PERMISSION_DENIED"
    if by == "launcher" and (left := int(control("OFFLINE", "0"))):
        (CLOUD / "OFFLINE").write_text(str(left - 1))
        return "Network is unreachable"
    if tool == "kubectl":
        return print("".join(control(f"{host}.log") for host in HOSTS))
    return gcloud(action, names, flags) if tool == "gcloud" else xpk(action, flags)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[0]).name, sys.argv[1:]))
