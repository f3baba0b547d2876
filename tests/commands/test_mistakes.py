import subprocess
import sys

import pytest

from mhr import runtime
from mhr.config import load_config, shipped
from mhr.evaluation.grid import read_grid
from tests.kit import finish, flags, snapshot, start


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.train.learning_rat=1", "did you mean train.learning_rate?"),
        ("--wokdir=x", "did you mean --workdir?"),
        ("--config=qq", "neither a .py file nor one of"),
        ("--config=qa:papr", "no variant 'papr'"),
        ("--config.train.steps=many", "should be a whole number"),
        ("--config.train.learning_rate=nan", "should be at least 0"),
        ("--config.train.batch_size=0", "should be at least 1"),
        ("--config.model.dtype=float16", "one of auto, bfloat16, float32"),
        ("--config.train.freeze=nothing", "matches no weight"),
        ("--config.mesh.tensor=3", "does not divide the 1 device"),
        ("--config.data.train={tmp}/absent.json", "absent.json"),
        ("--config.data.train={tmp}/bad.jsonl", "bad.jsonl, line 2"),
        ("--config.data.eval={tmp}/empty.json", "empty"),
    ],
)
def test_a_mistake_exits_2_and_touches_nothing(mhr, run, small, tmp_path, flag, message):
    (tmp_path / "bad.jsonl").write_text('{"question": "a", "answer": "b"}\n{"question": "c"}\n')
    (tmp_path / "empty.json").write_text("[]")
    before, compiled = snapshot(run), len(runtime.compilations)
    arguments = ["--config=qa", f"--workdir={run}", *flags(small), flag.format(tmp=tmp_path)]
    error = mhr("train", *arguments, code=2)
    assert message in error
    assert error.count("\n") == 1
    assert snapshot(run) == before
    assert len(runtime.compilations) == compiled


def test_a_batch_that_the_mesh_cannot_divide(run, small):
    before, env = snapshot(run), {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
    error = finish(start("train", "--config=qa", f"--workdir={run}", *flags(small), env=env), 2)
    assert "train.batch_size is 4, which the mesh cannot divide" in error
    assert snapshot(run) == before


def test_own_data_is_never_scored_on_the_generated_world_by_default():
    assert load_config("qa").data.eval == "world"
    assert load_config("qa", {"data.train": "mine.json"}).data.eval == ""
    assert load_config("qa", {"data.train": "mine.json", "data.eval": "world"}).data.eval == "world"


def test_a_flag_error_does_not_wait_for_jax():
    code = (
        "import sys, mhr.main as m; m.main(['train', '--config=qa', '--workdir=w', '--config.x=1'])"
    )
    imported = subprocess.check_output(
        [sys.executable, "-c", f"{code}; print('jax' in sys.modules)"]
    )
    assert imported.strip() == b"False"


@pytest.mark.parametrize(
    "spec",
    [*shipped(), "qa:paper", "qa:rag", "qa:prompts", "qa:evidence", "nene:paper", "nene:generate"],
)
def test_every_shipped_config_and_cell_loads(spec):
    grid = read_grid(spec, (), ())
    assert all(load_config(spec, cell).is_locked for cell in grid.train + grid.eval)
