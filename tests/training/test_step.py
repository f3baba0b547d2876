import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mhr.config import load_config
from mhr.data.sources import load_records
from mhr.input.planning import BatchShape
from mhr.kernels.dropout import NO_DROPOUT
from mhr.kernels.partitioning import map_over_replicas
from mhr.kernels.pattern import AttentionPattern
from mhr.kernels.reference import Kernels
from mhr.kernels.tpu import TpuKernels
from mhr.models.mesh import make_mesh
from mhr.training.optimizers import learning_rate, make_optimizer
from tests.kit import Bench, collectives, relative_error, worst_error

EVERY_VIEW = {"nene.order_share": 1.0, "nene.order_loss": "hard", "nene.documents": True}


def assert_same(actual, expected):
    assert relative_error(actual[1], expected[1]) < 1e-5
    assert worst_error(actual[0], expected[0]) < 1e-4


@pytest.mark.parametrize(
    ("family", "encoder", "ranker"), [("t5", "joint", "generate"), ("bart", "set", "head")]
)
def test_packing_accumulation_and_remat_change_nothing(tiny, world, family, encoder, ranker):
    overrides = EVERY_VIEW | {"nene.encoder": encoder, "nene.ranker": ranker}
    bench = Bench(tiny[family], "nene", overrides)
    examples = bench.examples(world[:6])
    one_batch, one_example = (1, 12, 512, 512, 6), (1, 5, 256, 96, 1)
    assert [len(bench.update(examples, s).batches) for s in (one_batch, one_example)] == [1, 6]
    expected = bench.gradients(examples, one_batch)
    assert_same(bench.gradients(examples, one_example), expected)
    policy = {"t5": "full", "bart": "save_products"}[family]
    again = Bench(
        tiny[family], "nene", overrides | {"train.remat": True, "train.remat_policy": policy}
    )
    assert_same(again.gradients(examples, one_batch), expected)


def test_packed_equals_one_sequence_a_row(tiny, world):
    bench = Bench(tiny["t5"])
    examples = bench.examples(world[:3])
    unpacked = bench.gradients(examples, (len(examples), 1, 192, 48, 1))
    assert_same(bench.gradients(examples, (1, 2, 640, 256, 16)), unpacked)


def compare_meshes(folder, family):
    """Runs in a process that has 8 simulated devices."""

    def gradients(overrides):
        bench = Bench(folder, "nene", EVERY_VIEW | {"nene.encoder": "set"} | overrides)
        records = load_records("world", bench.config, "eval")[:11]
        return bench.gradients(bench.examples(records), (1, 6, 192, 96, 2))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "devices", lambda: jax.local_devices()[:1])
        expected = gradients({})
    if family == "t5":
        check_collectives(folder)
        check_fused_attention_on_split_replicas()
    layouts = {"t5": [(1, 1), (8, 1), (1, 4), (2, 2)], "bart": [(2, 2)]}
    for fsdp, tensor in layouts[family]:
        assert_same(gradients({"mesh.fsdp": fsdp, "mesh.tensor": tensor}), expected)


def check_fused_attention_on_split_replicas():
    """A kernel's own `shard_map` must not mix the replicas' gradients."""
    rng, segments = np.random.default_rng(0), np.ones((2, 128), np.int32)
    x, bias = (np.float32(rng.normal(size=shape)) for shape in [(2, 2, 128, 2, 64), (2, 256)])

    def gradients(kernels, bias, x):
        def total(bias, x):
            prepared = kernels.prepare_attention(AttentionPattern(segments, segments, bias=bias))
            return jnp.square(kernels.attend(x / 8, x, x, prepared, NO_DROPOUT)).sum()

        return jax.grad(total, (0, 1))(bias, x)

    expected = jax.jit(jax.vmap(functools.partial(gradients, Kernels(), bias)))(x)
    fused = functools.partial(gradients, TpuKernels())
    with jax.set_mesh(make_mesh(2, 2)):
        found = jax.jit(lambda bias, x: map_over_replicas(fused, (bias,), (x,)))(bias, x)
    assert max(map(relative_error, *jax.device_get((found, expected)))) < 1e-4


def check_collectives(folder):
    """Under data parallelism, an update reduces its gradients once, in the optimizer's program."""
    bench = Bench(folder, overrides={"model.dtype": "bfloat16", "model.dropout": 0.1})
    programs, sums = bench.step.trace(BatchShape(1, 1, 64, 32, 1)), bench.step.abstract_gradients
    assert collectives(programs["gradients"].lower().compile()) == []
    assert collectives(bench.step.add.lower(sums, sums).compile()) == []
    assert collectives(programs["optimizer_update"].lower().compile()) == ["all-reduce"]


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_eight_devices_in_each_layout_equal_one(tiny, family):
    code = "import sys; from tests.training.test_step import compare_meshes as f; f(*sys.argv[1:])"
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", code, tiny[family], family]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert "full rematerialization" not in done.stderr  # XLA's word for gathering a whole batch.


def test_adamw_with_clipping_is_pytorchs():
    torch = pytest.importorskip("torch", reason="PyTorch is the oracle")
    rng, train = np.random.default_rng(0), load_config("base", {"train.weight_decay": 0.1}).train
    weights = {"w.weight": np.float32(rng.normal(size=(4, 3))), "w.bias": np.ones(3, np.float32)}
    theirs = {name: torch.tensor(x, requires_grad=True) for name, x in weights.items()}
    groups = [{"params": [x], "weight_decay": 0.1 * (x.ndim > 1)} for x in theirs.values()]
    reference, optimizer = torch.optim.AdamW(groups, lr=0.01), make_optimizer(train, 0.01)
    state = optimizer.init(weights)
    for scale in (3.0, 0.1, 1.0):
        gradients = {
            name: np.float32(scale * rng.normal(size=x.shape)) for name, x in weights.items()
        }
        changes, state = optimizer.update(gradients, state, weights)
        weights = jax.tree.map(np.add, weights, changes)
        for name, x in theirs.items():
            x.grad = torch.tensor(gradients[name])
        torch.nn.utils.clip_grad_norm_(theirs.values(), 1.0)
        reference.step()
    assert worst_error(weights, {name: x.detach().numpy() for name, x in theirs.items()}) < 1e-6


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.853553, 0.5, 0.146447]),
        ("cosine_restarts", [0.5, 1, 1, 0.5, 1, 0.5]),
    ],
)
def test_schedules_and_their_extension(schedule, expected):
    keys = {"schedule": schedule, "warmup": 2.0, "cycles": 2, "learning_rate": 1.0}
    train = load_config("base", {f"train.{key}": value for key, value in keys.items()}).train
    extended = [learning_rate(train, [6, 12], step) for step in range(12)]
    assert [learning_rate(train, [6], step) for step in range(6)] == extended[:6]
    assert extended[:6] == pytest.approx(expected, abs=1e-6)
    assert extended[7:] == extended[1:6]
