import json

import pytest

from mhr.main import main


@pytest.fixture
def mhr(capsys):
    """Runs the command line. Returns its JSON, or for a mistake its message."""

    def call(*arguments, code=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == code, capsys.readouterr().err
        out, err = capsys.readouterr()
        return json.loads(out) if out else err

    return call
