"""What a LoRA run keeps, how it finds its base again, and its layouts."""

import hashlib
import json
import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
from etils import epath

from mhr.commands.export import export
from mhr.commands.plan import plan
from mhr.commands.train import train
from mhr.config import load_config
from mhr.data.sources import load_records
from mhr.errors import UserError
from mhr.inference.job import InferenceJob
from mhr.models import adapter
from mhr.models.families import read_spec
from mhr.models.projections import select_projections, targets_for
from mhr.models.untrained import SIZES, write_untrained
from mhr.training.restore import array_handler
from tests.kit import (
    FULL,
    Bench,
    finish,
    flags,
    losses_of,
    relative_error,
    snapshot,
    start_hosts,
    weights_of,
    worst_error,
)
from tests.lora.peers import LORA, NO_STEPS, RUN, edit_json, save_adapter


def test_a_checkpoint_holds_only_the_adapter(adapted):
    for item in ("weights", "optimizer"):
        tree = array_handler().metadata(epath.Path(adapted / "checkpoints/6" / item)).tree
        names = [str(path) for path, x in jax.tree.leaves_with_path(tree) if x.shape]
        assert len(names) == {"weights": 2, "optimizer": 4}[item] * (2 * 7 + 2 * 11)
        assert all(".lora_" in name for name in names)


def test_the_hash_is_of_the_float32_weights_in_the_order_of_their_names(adapted, tiny, monkeypatch):
    weights = safetensors.numpy.load_file(f"{tiny['t5']}/model.safetensors")
    expected = hashlib.sha256(b"".join(weights[name].tobytes() for name in sorted(weights)))
    record = json.loads((adapted / "model/base.json").read_text())
    assert record == {"name": tiny["t5"], "step": None, "sha256": expected.hexdigest()}
    at_once = weights_of(adapted)
    monkeypatch.setattr(adapter, "LEAST_PART_BYTES", 0)
    np.testing.assert_equal(weights_of(adapted), at_once)


def test_a_resume_finds_a_moved_base_and_refuses_a_changed_one(run, adapted, small, tmp_path):
    shutil.rmtree(run / "checkpoints/6")
    moved, record = tmp_path / "moved", run / "model/base.json"
    edit_json(record, name=str(moved))

    def assert_refused(message):
        before = snapshot(run)
        with pytest.raises(UserError, match=message):
            train(load_config("qa", small | RUN | {"train.steps": 9}), run)
        with pytest.raises(UserError, match=message):
            weights_of(run)
        assert snapshot(run) == before

    assert_refused(f'If the base has moved, change "name" in {record}')
    file = shutil.copytree(small["model.name"], moved) / "model.safetensors"
    weights = safetensors.numpy.load_file(file)
    weights["lm_head.weight"][-1, -1] += 1e-6
    safetensors.numpy.save_file(weights, file)
    assert_refused("not the model that this adapter was trained on")

    shutil.copytree(small["model.name"], moved, dirs_exist_ok=True)
    train(load_config("qa", small | RUN), run)
    assert losses_of(run) == losses_of(adapted)
    np.testing.assert_equal(weights_of(run), weights_of(adapted))


def test_a_new_adapter_changes_nothing_and_its_base_may_be_a_run(trained, small, tmp_path):
    keys = RUN | NO_STEPS | {"model.name": str(trained)}
    train(load_config("qa", small | keys), tmp_path / "run")
    np.testing.assert_equal(weights_of(tmp_path / "run"), weights_of(trained, "best"))
    with pytest.raises(UserError, match="which PEFT cannot load"):
        export(tmp_path / "run", tmp_path / "adapter", adapter=True)

    export(trained, tmp_path / "base")
    edit_json(tmp_path / "run/model/base.json", name=str(tmp_path / "base"))
    export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    np.testing.assert_equal(weights_of(tmp_path / "adapter"), weights_of(trained, "best"))
    with pytest.raises(UserError, match="would overwrite the input"):
        export(tmp_path / "run", tmp_path / "base", overwrite=True)


def test_full_training_starts_from_the_merged_weights(adapted):
    np.testing.assert_equal(
        jax.device_get(Bench(str(adapted)).weights), weights_of(adapted, "best")
    )


def test_a_tasks_own_weights_are_trained_and_exported_beside_the_adapter(small, tmp_path):
    (tmp_path / "task.py").write_text(
        "from mhr.tasks.qa import QA\n"
        "class WithHead(QA):\n"
        "    def new_weights(self, spec, rng):\n"
        "        return {'head.weight': rng.normal(size=(2, spec.width))}\n"
    )
    keys = RUN | NO_STEPS | {"task": f"{tmp_path}/task.py:WithHead"}
    train(load_config("qa", small | keys), tmp_path / "run")
    export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    expected = np.random.default_rng(0).normal(size=(2, 32)).astype(np.float32)
    for name in ("run", "adapter"):
        other_seed = LORA | {"task": keys["task"], "seed": 1}
        bench = Bench(str(tmp_path / name), overrides=other_seed)
        assert "head.weight" in bench.step.abstract_gradients.weights
        np.testing.assert_array_equal(bench.weights["head.weight"], expected)
        np.testing.assert_array_equal(bench.generate(1).weights["head.weight"], expected)


def test_only_a_lora_run_has_an_adapter_to_export(trained, tmp_path):
    with pytest.raises(UserError, match=r"--adapter is for a run with lora\.rank"):
        export(trained, tmp_path, adapter=True)


@pytest.mark.parametrize(
    ("model", "targets", "count", "for_peft"),
    [
        ("t5-tiny", "", 36, ["k", "o", "q", "v", "wi_0", "wi_1", "wo"]),
        ("t5-tiny", "mlp, q", 18, ["q", "wi_0", "wi_1", "wo"]),
        ("bart-tiny", "q,v_proj", 12, ["q_proj", "v_proj"]),
        ("bart-tiny", "attention", 24, ["k_proj", "out_proj", "q_proj", "v_proj"]),
        ("bart-tiny", "decoder.layers.1.fc2", 1, ["model.decoder.layers.1.fc2"]),
    ],
)
def test_targets(model, targets, count, for_peft):
    spec = read_spec(SIZES[model])
    layers = select_projections(spec, targets)
    assert len(layers) == count
    assert targets_for(spec, layers) == for_peft


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lora.targets": "q,query"}, "has 'query', which names no layer.*q, k, v, o, wi_0"),
        ({"lora.targets": "lm_head"}, "names no layer"),
        ({"lora.rank": 33}, "exceeds the model's width, 32"),
    ],
)
def test_a_mistake_leaves_no_folder(small, tmp_path, keys, message):
    with pytest.raises(UserError, match=message):
        train(load_config("qa", small | LORA | keys), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_plan_counts_what_peft_trains(tiny, tmp_path):
    trained, total = save_adapter(tiny["t5"], tmp_path).get_nb_trainable_parameters()
    keys = LORA | {"model.name": str(tmp_path), "lora.targets": "q,v"}
    planned = plan(load_config("qa", keys))
    assert (planned["trained_parameters"], planned["parameters"]) == (trained, total)
    assert planned["checkpoint_gb"] == pytest.approx(3 * 4 * trained / 1e9, rel=0.001)
    assert planned["gb_per_device"]["gradients"] == pytest.approx(4 * trained / 1e9)


def test_t5_11b_fits_a_device_on_which_full_training_does_not():
    keys = {"model.name": "t5-11b", "train.remat": True}
    whole, adapted = (
        plan(load_config("qa", keys | {"lora.rank": rank}), device_memory=80) for rank in (0, 8)
    )
    assert (whole["fits"], adapted["fits"]) == (False, True)
    assert adapted["gb_per_device"]["weights"] == pytest.approx(2 * 11.307, rel=0.02)


def compare_meshes(folder):
    """Runs in a process that has 8 simulated devices."""

    def results(overrides):
        keys = LORA | {"nene.order_loss": "hard"} | overrides
        bench = Bench(folder, "nene", keys)
        records = load_records("world", bench.config, "eval")[:8]
        gradients = bench.gradients(bench.examples(records), (1, 3, 256, 128, 2))
        inference = InferenceJob(bench.config, bench.model.description, bench.setup.task_weights)
        validating = inference.use(bench.weights)
        assert validating.weights.keys() == bench.weights.keys()
        return gradients, jax.device_get(bench.generate(1).weights), bench.setup.base.sha256

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "devices", lambda: jax.local_devices()[:1])
        for count in ("device_count", "local_device_count"):
            patch.setattr(jax, count, lambda: 1)
        expected, expected_merged, expected_hash = results({})
    for fsdp, tensor in [(2, 2), (1, 1), (8, 1), (1, 4)] if FULL else [(2, 2)]:
        keys = {"mesh.fsdp": fsdp, "mesh.tensor": tensor, "train.remat": FULL}
        gradients, merged, sha256 = results(keys)
        assert relative_error(gradients.terms, expected.terms) < 1e-5
        assert worst_error(gradients.weights, expected.weights) < 1e-4
        assert worst_error(merged, expected_merged) < 1e-6
        assert sha256 == expected_hash


def test_nene_on_eight_devices_equals_one(world, tmp_path):
    texts = [paragraph.text for record in world for paragraph in record.paragraphs]
    write_untrained(tmp_path / "base", SIZES["t5-tiny"] | {"num_layers": 1}, texts)
    save_adapter(tmp_path / "base", tmp_path / "adapter", target_modules="all-linear")
    code = "import sys; from tests.lora.test_runs import compare_meshes as f; f(sys.argv[1])"
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", code, tmp_path / "adapter"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert "full rematerialization" not in done.stderr  # XLA's word for gathering a whole batch.


@pytest.mark.skipif(not FULL, reason="each host compiles the run")
def test_two_hosts_under_fsdp_resume_and_export_a_run(run, small, tmp_path):
    shutil.rmtree(run / "checkpoints/6")
    keys = flags(small | RUN | {"mesh.fsdp": 2, "data.eval": "world"})
    for command in (
        ["train", "--config=qa", *keys],
        ["export", "--adapter", f"--output={tmp_path / 'adapter'}"],
    ):
        results = [finish(host) for host in start_hosts(2, *command, f"--workdir={run}")]
        assert results[0]["step"] == 6
    np.testing.assert_equal(weights_of(tmp_path / "adapter"), weights_of(run))
    assert worst_error(weights_of(run), weights_of(run, 4)) > 1e-3
