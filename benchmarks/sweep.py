"""A sweep over ten checkpoints, beside ten warm evaluations and one start-up.

python benchmarks/sweep.py [--config.KEY=VALUE ...]

The target is a sweep of at most 1.2 times the ten, plus the start-up. It needs 10 GB of disk.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mhr import allocator
from mhr.main import call

TRAIN = {"train.steps": 10, "train.batch_size": 2, "checkpoint.every": 1, "checkpoint.keep": 0}
TRAIN |= {"world.train": 50, "world.eval": 24, "decode.max_new_tokens": 16}


def process(arguments):
    subprocess.run([sys.executable, "-m", "mhr", *arguments], check=True, stdout=subprocess.DEVNULL)


def main():
    allocator.keep_memory()
    with tempfile.TemporaryDirectory() as run:

        def seconds(how, *arguments):
            shutil.rmtree(Path(run, "eval"))
            began = time.perf_counter()
            how([*arguments, f"--workdir={run}"])
            return time.perf_counter() - began

        flags = [f"--config.{key}={value}" for key, value in TRAIN.items()]
        process(["train", "--config=qa", f"--workdir={run}", *flags, *sys.argv[1:]])
        warm = sorted(seconds(call, "eval", f"--step={step}") for step in (1, 3, 5, 7, 9))[2]
        start_up = seconds(process, "eval") - warm
        sweep = seconds(process, "sweep")
    times = {"warm_eval": warm, "start_up": start_up, "sweep": sweep}
    print(json.dumps(times | {"ratio": (sweep - start_up) / (10 * warm)}))


if __name__ == "__main__":
    main()
