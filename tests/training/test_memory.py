import dataclasses
import subprocess
import sys

import psutil
import pytest

from mhr.config import load_config
from mhr.data.records import Paragraph
from mhr.errors import UserError
from mhr.input.planning import BatchShape
from mhr.models.pretrained import Pretrained
from mhr.models.untrained import SIZES, write_untrained
from mhr.runtime.memory import host_bytes
from mhr.tasks.catalog import make_task
from mhr.training import setup
from mhr.training.memory import activation_bytes
from tests.kit import Bench


@pytest.mark.parametrize(
    ("memberships", "limits", "expected"),
    [
        ("0::/job/step", {"job/memory.max": "4096", "job/step/memory.max": "max"}, 4096),
        ("0::/", {"memory.max": "8192"}, 8192),
        ("3:cpu:/a\n2:memory:/docker/1", {"memory/memory.limit_in_bytes": "2048"}, 2048),
        ("0::/", {"memory.max": "max"}, psutil.virtual_memory().total),
    ],
)
def test_a_cgroups_limit_counts(tmp_path, memberships, limits, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    for name, text in (files | {"proc/self/cgroup": memberships}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert host_bytes(tmp_path) == expected


@pytest.mark.parametrize("remat", [None, "full"])
def test_the_estimate_is_above_xlas_count_but_not_far(tiny, remat):
    bench = Bench(tiny["t5"], overrides={"train.remat": bool(remat)})
    shape = BatchShape(1, 8, 512, 128, 4)
    counted = (
        bench.step.trace(shape)["gradients"].lower().compile().memory_analysis().temp_size_in_bytes
    )
    assert counted < activation_bytes(bench.spec, bench.kernels, shape, 1, remat) < 4 * counted


def test_recomputing_a_deep_model_saves_the_memory_that_is_estimated(tmp_path):
    """With two layers, a compiler that keeps them all alive at once would pass."""
    deep = SIZES["t5-tiny"] | {"num_layers": 12, "num_decoder_layers": 1, "d_ff": 512}
    write_untrained(tmp_path, deep, ["some words"])
    bench, shape = (
        Bench(str(tmp_path), overrides={"train.remat": True}),
        BatchShape(1, 16, 256, 16, 1),
    )
    compiled = bench.step.trace(shape)["gradients"].lower().compile()
    estimate = activation_bytes(bench.spec, bench.kernels, shape, 1, "full")
    assert compiled.memory_analysis().temp_size_in_bytes < estimate


def test_a_long_example_is_recomputed_or_else_refused_at_once(tiny, world, monkeypatch):
    monkeypatch.setattr(setup, "device_bytes", lambda: 2**29)
    task, model = make_task(load_config("nene")), Pretrained(tiny["t5"]).description

    def with_a_record_of(repeats):
        paragraphs = (
            *world[0].paragraphs,
            Paragraph("Long", ("It goes on and on. " * repeats,) * 300),
        )
        long = dataclasses.replace(world[0], id="long", paragraphs=paragraphs)
        return setup.TrainingSetup(task, model, [*world[1:], long], {})

    made = with_a_record_of(1)
    budget = made.train_step.budget
    assert budget.remat_for(made.shape) is None
    assert budget.remat_for(BatchShape(1, 2, 4096, 64, 1)) == "full"
    with pytest.raises(UserError, match=r"example long has [\d,]+ tokens, too many .* 0.5 GB"):
        with_a_record_of(70)


FRAGMENTING = """
import numpy, psutil
from mhr import allocator

if not allocator.keep_memory():
    print(0, 0)
    raise SystemExit
after_step, pins, sizes = allocator.HeapTrimmer(), [], []
for step in range(12):  # Each step's buffer is too large for the hole that the last one left.
    scratch = numpy.ones(2**26 + step * 2**20, "uint8")
    pins.append(numpy.empty(2**26 + step * 2**20, "uint8"))
    del scratch
    after_step()
    sizes.append(psutil.Process().memory_info().rss)
print(sizes[0], max(sizes))
"""


def test_the_holes_of_a_kept_heap_are_given_back():
    output = subprocess.run([sys.executable, "-c", FRAGMENTING], capture_output=True, check=True)
    first, most = map(int, output.stdout.split())
    if not first:
        pytest.skip("the heap is kept only under glibc, on a CPU")
    assert most < first + 3 * 2**26
