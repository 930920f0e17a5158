"""examples/own_trainer.py."""

import runpy
import sys
from pathlib import Path

import pytest
from lightning import seed_everything

import transmorph as tm
from tests.helpers.training import create_subject
from transmorph.networks.checkpoint.model import TrainedModel

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_trainer.py"


def test_example_trains_saves_and_registers(tmp_path, monkeypatch):
    images = [create_subject(seed)[0] for seed in range(3)]
    for index, image in enumerate(images):
        tm.write_image(image, tmp_path / "scans" / f"{index}.nii")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), "scans"])
    seed_everything(0)
    scores = runpy.run_path(EXAMPLE)["trainer"].callback_metrics
    assert scores["val/correlation"] > scores["val/initial_correlation"]
    assert TrainedModel.load("model.safetensors").preprocessing.spacing == pytest.approx(images[0].grid.spacing)
    assert tm.read_image("result/warped.nii.gz").grid.shape == images[0].grid.shape
    assert len(EXAMPLE.read_text().splitlines()) <= 25
