import os
from pathlib import Path

import pytest

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real datasets, which is not part of the repository."""
    if not os.environ.get("MHR_TEST_DATA"):
        pytest.skip("set MHR_TEST_DATA to a folder of real datasets")
    return Path(os.environ["MHR_TEST_DATA"]).resolve()
