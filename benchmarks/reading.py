"""Time and peak memory of reading HotpotQA-sized files, and of generating the world.

python benchmarks/reading.py HOTPOTQA.json

The file's records are repeated under new ids. Each size runs in a process of its own.
"""

import json
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

from mhr.configs.base import get_config
from mhr.data import files, sources


def measure(source: str, entities: int = 0) -> dict[str, float]:
    config = get_config()
    config.world.update(entities=entities, train=entities)
    start = time.process_time()
    records = sources.load_records(source, config, "train")
    return {
        "records": len(records),
        "cpu_seconds": round(time.process_time() - start, 2),
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }


def main(sample: str) -> None:
    rows = [row for _, row in files.read_rows(sample)]
    pool = multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1)
    with pool, tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "train.json"
        for count in (9_000, 90_000):
            with path.open("w") as file:  # One list on one line, as the official file is.
                for i in range(count):
                    file.write(("," if i else "[") + json.dumps(rows[i % len(rows)] | {"_id": i}))
                file.write("]")
            print({"file_mb": path.stat().st_size >> 20} | pool.apply(measure, [str(path)]))
        for entities in (10_000, 100_000):
            print({"entities": entities} | pool.apply(measure, ["world", entities]))


if __name__ == "__main__":
    main(*sys.argv[1:])
