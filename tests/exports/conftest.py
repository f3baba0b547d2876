import shutil
from dataclasses import replace

import pytest

from mhr.commands.export import export
from mhr.commands.train import train
from mhr.config import load_config
from mhr.storage.run_folder import RunFolder


@pytest.fixture(autouse=True)
def one_pytorch_thread():
    """Several threads make a tiny model many times slower on a busy machine."""
    try:
        import torch
    except ImportError:
        yield
        return
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def qa_export(trained, tmp_path_factory):
    """The export of a short QA run. Tests that would change it copy it."""
    folder = tmp_path_factory.mktemp("qa_export")
    export(trained, folder)
    return folder


@pytest.fixture(scope="session")
def generating_export(trained, small, tmp_path_factory):
    """The same weights with the config `nene:generate`. They are nearly random, so that the outputs
    vary. test_tutorial.py has a NENE that was trained."""
    folder = tmp_path_factory.mktemp("nene")
    run = RunFolder(shutil.copytree(trained, folder / "run"))
    run.write(replace(run.read(), config=load_config("nene:generate", small)))
    export(run.path, folder / "export")
    return folder / "export"


@pytest.fixture(scope="session")
def nene_export(small, tmp_path_factory):
    """The export of the default NENE after one small step, so that its outputs vary too."""
    folder = tmp_path_factory.mktemp("head")
    keys = {"train.steps": 1, "train.learning_rate": 1e-5, "data.eval": ""}
    train(load_config("nene", small | keys), folder / "run")
    export(folder / "run", folder / "export")
    return folder / "export"
