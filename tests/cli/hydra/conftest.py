"""Fixtures for train.py and infer.py."""

import pytest

from tests.helpers.hydra_commands import SPECIAL_NAME, create_command_runner
from tests.helpers.training import SLICE_SHAPE, train_model, write_manifest, write_subjects


@pytest.fixture(scope="session")
def data_directory(tmp_path_factory):
    """Images, their lists and a model, in a directory whose name has characters that break Hydra's grammar."""
    data_directory = tmp_path_factory.mktemp("experiments") / SPECIAL_NAME
    train_model(data_directory / "run", f"data.subjects={write_subjects(data_directory, SLICE_SHAPE)}")
    write_manifest(
        data_directory / "cases.csv",
        [{"id": index, "fixed": "0_image.nii", "moving": f"{index}_image.nii"} for index in "12"],
    )
    write_manifest(data_directory / "unlabeled.csv", [{"image": "0_image.nii"}, {"image": "1_image.nii"}])
    return data_directory


@pytest.fixture
def run_command(monkeypatch, capfd, tmp_path):
    return create_command_runner(monkeypatch, capfd, tmp_path)
