import shutil
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def format_1_directory(tmp_path, monkeypatch):
    """Change to a copy of tests/data/formats/1, which earlier versions wrote from the synthetic images in `scans`."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "data" / "formats" / "1", tmp_path / "1"))
