import gc
import os
from pathlib import Path

import pytest

# The test processes share the cores, so a spinning OpenMP thread would delay the one that it waits for.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch  # OpenMP reads the variable on import.

# Fewer collections than at the default of 2000, since each full one traverses the objects of all imported libraries.
gc.set_threshold(100_000)

TESTS = Path(__file__).parent
SHARED = TESTS.resolve().parents[1] / "shared"
collect_ignore = ["monai"]  # `make test-monai` runs it in an environment of its own.

# Triton reads this on import. It affects only the tests marked `triton`, which select the kernels for CPU tensors.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def shared():
    """The directory of real images and evaluation tools next to the checkout."""
    if not SHARED.is_dir():
        pytest.skip("needs the real images in ../shared")
    return SHARED


def pytest_ignore_collect(collection_path, config):
    """`pytest -m cuda` must not import the other tests, whose oracles a GPU machine may lack."""
    if config.option.markexpr == "cuda" and collection_path.parent == TESTS and collection_path.name != "cuda":
        return True
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("triton"):
        pytest.importorskip("triton")
        if torch.cuda.is_available():
            pytest.skip("the tests marked cuda run the same kernels on the GPU")
