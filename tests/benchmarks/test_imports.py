"""No test runs the experiments, so these tests catch references to code that was renamed or removed."""

import importlib
import re
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks require Linux")
PACKAGE_DIRECTORY = Path(__file__).parents[2] / "benchmarks"
SOURCES = {
    ".".join(path.relative_to(PACKAGE_DIRECTORY).with_suffix("").parts): path.read_text("utf-8")
    for path in sorted(PACKAGE_DIRECTORY.rglob("[!_]*.py"))
}
PEER_PACKAGES = {"ants", "cv2", "SimpleITK"}


@pytest.mark.parametrize("module", SOURCES)
def test_benchmark_module_is_importable(module, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())  # peers.itk appends to it.
    try:
        importlib.import_module(f"benchmarks.{module}")
    except ModuleNotFoundError as error:
        if error.name not in PEER_PACKAGES:
            raise
        pytest.skip(f"{error.name} is not installed")


def test_functions_called_in_subprocesses_exist():
    references = re.findall(r'"((?:experiments|harness|peers)\.\w+)\.(\w+)"', "".join(SOURCES.values()))
    assert references
    for module, function in references:
        assert f"\ndef {function}(" in SOURCES[module], f"{module}.{function}"
