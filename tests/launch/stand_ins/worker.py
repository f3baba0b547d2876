"""Stands in for `python -m mhr`. It records how it was started, then acts as $PLAN says.

$PLAN has one step for each attempt, separated by semicolons; the last repeats. A step has one
action for each process, separated by commas: an exit code, `wait` (until SIGTERM, then save and
exit 75, or until the file `go` appears), `hang` (deaf to SIGTERM) or `die` (SIGKILL).
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import plugin  # The user's own module, from the working directory.

records = Path(os.environ["RECORDS"])
rank = int(os.environ.get("MHR_PROCESS_ID") or os.environ.get("TPU_WORKER_ID") or 0)
who = os.environ.get("SLURM_ARRAY_TASK_ID", rank)
attempt = len(list(records.glob(f"start-*-{who}.json")))
steps = os.environ.get("PLAN", "0").split(";")
actions = steps[min(attempt, len(steps) - 1)].split(",")
action = actions[rank % len(actions)]


def save(*_):
    time.sleep(0.2)
    (records / f"saved-{attempt}-{who}").touch()
    sys.exit(75)


signal.signal(signal.SIGTERM, signal.SIG_IGN if action == "hang" else save)
record = {
    "argv": sys.argv[1:],
    "env": {k: v for k, v in os.environ.items() if k.startswith(("MHR_", "NOTE"))},
    "pid": os.getpid(),
    "edit": "first edit",
    "plugin": plugin.NAME,
    "data": Path("my data.json").exists(),
}
(records / f"partial-{who}").write_text(json.dumps(record))
(records / f"partial-{who}").rename(records / f"start-{attempt}-{who}.json")
print(f"worker {who} does {action}", file=sys.stderr, flush=True)

if action in ("wait", "hang"):
    for _ in range(3000):
        if (records / "go").exists():
            break
        time.sleep(0.05)
elif action == "die":
    time.sleep(0.3)
    os.kill(os.getpid(), signal.SIGKILL)
elif action != "0":
    sys.exit(int(action))
print("{noise} from a native library")
if rank == 0:
    print(json.dumps({"em": 50.0, "attempt": attempt}))
