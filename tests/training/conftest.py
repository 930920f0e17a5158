import pytest

from tests.helpers.training import SLICE_SHAPE, write_subjects


@pytest.fixture(scope="session")
def volumes(tmp_path_factory):
    """The override for three small training volumes and one validation volume."""
    return f"data.subjects={write_subjects(tmp_path_factory.mktemp('volumes'), splits=['train'] * 3 + ['val'])}"


@pytest.fixture(scope="session")
def slices(tmp_path_factory):
    """The override for six 2-D training images and two validation images."""
    directory = tmp_path_factory.mktemp("slices")
    return f"data.subjects={write_subjects(directory, SLICE_SHAPE, ['train'] * 6 + ['val'] * 2)}"
