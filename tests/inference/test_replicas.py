"""Inference on eight simulated devices, which need a process of their own."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from mhr.data.sources import load_records
from mhr.inference import job, slots
from mhr.inference.replicas import replica_meshes
from mhr.models.families import read_spec
from mhr.models.untrained import SIZES
from tests.exports.programs import approximately
from tests.kit import Bench, collectives


def check_replicas(folder):
    eleven_billion = read_spec(SIZES["t5-11b"])
    for gigabytes, devices in {95: 1, 32: 4, 10: 8}.items():
        meshes = replica_meshes(eleven_billion, "bfloat16", 1, gigabytes * 2**30)
        assert [mesh.size for mesh in meshes] == [devices] * (8 // devices)

    def predict(overrides):
        """From a trainer's weights. Also the decoding loop's program, and its state."""
        keys = {"decode.max_new_tokens": 70, "decode.batch_size": 2, "train.batch_size": 8}
        keys["nene.documents"] = True  # So that the decoder reads states that are already there.
        bench, calls, run = Bench(folder, "nene", keys | overrides), [], slots.run_slots

        def recorded(*arguments):
            state = arguments[4]
            if not calls:
                calls.append((run.lower(*arguments).compile(), state.cache[0].keys.sharding))
            used.update(state.cursor.devices())
            return run(*arguments)

        used = set()
        inference = job.InferenceJob(
            bench.config, bench.model.description, bench.setup.task_weights
        )
        model = inference.use(bench.weights)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(slots, "run_slots", recorded)
            rows = bench.task.predict(load_records("world", bench.config, "eval")[:4], model)
        return rows, *calls[0], used

    expected, program, _, used = predict({"mesh.fsdp": 8})
    assert collectives(program) == []  # No weight is gathered, and no device waits for another.
    assert len(used) == 4  # One for each record.
    rows, program, cache, used = predict({"mesh.fsdp": 2, "mesh.tensor": 4})
    assert rows == approximately(expected)
    assert len(used) == jax.device_count()
    assert cache.shard_shape((2, 4, 64, 8)) == (2, 1, 64, 8)
    assert "all-reduce" in collectives(program)
    assert np.unique([row["prediction"] for row in rows]).size > 1


def test_replicas_decode_alone_and_a_split_one_gives_the_same_texts(tiny):
    code = (
        "import sys; from tests.inference.test_replicas import check_replicas as f; f(sys.argv[1])"
    )
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
    assert subprocess.run([sys.executable, "-c", code, tiny["t5"]], env=env).returncode == 0
