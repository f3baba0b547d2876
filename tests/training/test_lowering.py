"""No accelerator is needed to check that the step and the decoding loop lower for one."""

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding

from mhr.config import load_config
from mhr.inference import slots
from mhr.inference.encoder import encode_rows
from mhr.inference.replicas import inference_weights
from mhr.inference.search import Strategy
from mhr.input.planning import BatchShape
from mhr.kernels.reference import Kernels
from mhr.kernels.tpu import TpuKernels
from mhr.models.families import read_spec
from mhr.models.packing import PackedRows
from mhr.models.untrained import SIZES
from mhr.tasks.catalog import make_task
from mhr.training.memory import MemoryBudget
from mhr.training.state import abstract_state
from mhr.training.step import TrainStep
from tests.kernels.abstract import CHIPS, abstract_mesh
from tests.kit import FULL

SPECS = {
    "t5": read_spec(SIZES["t5-tiny"] | {"d_model": 256, "d_kv": 64, "num_layers": 1}),
    "bart": read_spec(
        SIZES["bart-tiny"] | {"d_model": 256, "encoder_layers": 1, "decoder_layers": 1}
    ),
}
LAYOUTS = [(1, 1, 1), (8, 1, 1), (1, 8, 1), (1, 1, 4), (2, 2, 2)]
CASES = [(chip, layout, family) for chip in CHIPS for layout in LAYOUTS for family in SPECS]


def lowered_text(mesh, platform, compiled, *arguments):
    with jax.sharding.use_abstract_mesh(mesh):
        return compiled.trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def step_texts(mesh, spec, kernels, platform):
    config = load_config("nene", {"train.remat": mesh.shape["fsdp"] > 1})
    config.nene.order_loss = "hard"
    task = make_task(config)
    state = abstract_state(
        spec, task.new_weights(spec, np.random.default_rng(0)), config.train, mesh
    )
    step = TrainStep(task, MemoryBudget.of(config, spec, kernels, state, 2**34), mesh, state)
    traced = step.trace(BatchShape(1, 2, 640, 128, 2, 24))
    return [each.lower(lowering_platforms=(platform,)).as_text() for each in traced.values()]


def decoding_texts(mesh, spec, kernels, platform):
    weights = inference_weights(spec, "bfloat16", mesh)
    inputs = slots.SlotInputs(
        np.ones((2, 128), bool),
        np.zeros((2, 16), np.int32),
        np.ones(2, np.int32),
        np.zeros(2, np.uint32),
        np.zeros((2, 4, 4), np.int32),
    )
    with jax.sharding.use_abstract_mesh(mesh):
        state = slots.create_slots.eval_shape(spec, kernels, 4, weights, inputs)
    state = jax.tree.map(lambda x: x.update(sharding=NamedSharding(mesh, jax.P())), state)
    source = np.zeros((2, 128, spec.width), np.float32)
    calls = [
        (encode_rows, spec, kernels, weights, PackedRows.empty(2, 128)),
        (slots.fill_slots, spec, kernels, weights, state, np.arange(2), inputs, source),
        (
            slots.run_slots,
            spec,
            kernels,
            Strategy(4),
            weights,
            state,
            np.ones(2, bool),
            np.int32(1),
        ),
    ]
    return [lowered_text(mesh, platform, *call) for call in calls]


# The short form has each chip, each layout and each family, but not in every combination.
@pytest.mark.parametrize(("chip", "layout", "family"), CASES if FULL else CASES[::9] + CASES[-4:-3])
def test_the_step_and_the_decoding_loop_lower_for_tpus(chip, layout, family):
    spec, kernels = SPECS[family], TpuKernels("bfloat16")
    gradients, _ = step_texts(abstract_mesh(chip, *layout), spec, kernels, "tpu")
    assert "tpu_custom_call" in gradients
    assert "x640x640x" not in gradients  # No attention weights.
    encoder, _, loop = decoding_texts(abstract_mesh(chip, tensor=layout[2]), spec, kernels, "tpu")
    assert "tpu_custom_call" in encoder
    assert "stablehlo.while" in loop


def test_the_reference_lowers_for_cuda_without_the_cpus_detours():
    mesh = jax.sharding.AbstractMesh((1, 1, 1), ("data", "fsdp", "tensor"))
    arguments = mesh, SPECS["t5"], Kernels("bfloat16"), "cuda"
    texts = step_texts(*arguments) + decoding_texts(*arguments)
    assert "bf16" in texts[0]
    assert not any("LayoutConstraint" in text for text in texts)
