import nibabel
import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import transmorph as tm
from tests.helpers.golden import GOLDEN_DIRECTORY, generate_images
from tests.helpers.reference_checkpoint import write_reference_checkpoint
from transmorph.cli.main import app
from transmorph.errors import InputError
from transmorph.io.images import read_grid
from transmorph.io.pickles import read_weights
from transmorph.io.transforms.voxel_fields import compute_index_displacement
from transmorph.networks.checkpoint.model import TrainedModel
from transmorph.networks.transmorph.bspline import compute_legacy_sampler_offset

LIA_AFFINE = np.array([[-1.0, 0, 0, 16], [0, 0, 1, -48], [0, -1, 0, 32], [0, 0, 0, 1]])


@pytest.mark.parametrize("name", ["oasis", "bspl"])
def test_converted_model_matches_reference_field_for_reoriented_scans(tmp_path, name):
    case = write_reference_checkpoint(tmp_path / "dsc0.744.pth.tar", name)
    model = tm.convert(tmp_path / "dsc0.744.pth.tar", tmp_path / "model.safetensors")
    scans = [nibabel.Nifti1Image(image[0, 0].numpy(), LIA_AFFINE) for image in generate_images(case)]
    result = tm.register(*map(nibabel.as_closest_canonical, scans), stages=f"model:{model}")
    grid, reference = read_grid(scans[0]), case["outputs"]["displacement"]
    actual = compute_index_displacement(result.transform, grid, grid)
    if name == "bspl":
        actual = actual - compute_legacy_sampler_offset(grid.shape)
    with np.load(GOLDEN_DIRECTORY / f"{name}.npz") as expected:
        tolerance = reference["tolerance"] * reference["max_abs"]
        np.testing.assert_allclose(actual.flatten()[:: reference["step"]], expected["displacement"], 0, tolerance)


def test_convert_legacy_checkpoint_records_default_preprocessing(tmp_path):
    write_reference_checkpoint(file := tmp_path / "old.pth.tar", "bayes", zipped=False)
    assert b"numpy._core.multiarray" in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(b"numpy._core.multiarray", b"numpy.core.multiarray"))
    model = TrainedModel.load(tm.convert(file, tmp_path / "m.safetensors"))
    preprocessing = model.preprocessing
    assert (preprocessing.spacing, preprocessing.orientation, preprocessing.intensity_range) == (
        (1, 1, 1),
        "LIA",
        (0, 1),
    )
    assert model.network.architecture == "bayes"


def test_unzipped_checkpoint_is_read_exactly(tmp_path):
    values = torch.rand(6, 8, generator=torch.Generator().manual_seed(0))
    weights = torch.nn.BatchNorm1d(3).state_dict() | {"full": values, "view": values[1:, ::3].T, "empty": values[:0]}
    weights |= {"half": values.half(), "mask": values > 0.5, "parameter": torch.nn.Parameter(values.double())}
    torch.save(weights, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    torch.testing.assert_close(read_weights(tmp_path / "old.pth"), dict(weights), atol=0, rtol=0)


def test_convert_settings_override_network_and_preprocessing_defaults(tmp_path):
    write_reference_checkpoint(tmp_path / "x.pth.tar", "sin")
    settings = ["position_embedding=sin", "spacing=1.5,1.5,2", "orientation=RAS", "intensity_range=null"]
    arguments = ["convert", str(tmp_path / "x.pth.tar"), str(tmp_path / "m.safetensors")]
    assert "plain network" in CliRunner().invoke(app, arguments + [f"--set={text}" for text in settings]).output
    model = TrainedModel.load(tmp_path / "m.safetensors")
    preprocessing = model.preprocessing
    assert (preprocessing.spacing, preprocessing.orientation, preprocessing.intensity_range) == (
        (1.5, 1.5, 2),
        "RAS",
        None,
    )
    assert model.network.options.position_embedding == "sin"
    with pytest.raises(InputError, match="--overwrite"):
        tm.convert(tmp_path / "x.pth.tar", tmp_path / "m.safetensors")


class CreatesFileOnUnpickle:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (
            lambda file: write_reference_checkpoint(file, epoch=CreatesFileOnUnpickle(file.with_name("ran"))),
            "would run '_?io.open'",
        ),
        (
            lambda file: write_reference_checkpoint(
                file, zipped=False, epoch=CreatesFileOnUnpickle(file.with_name("ran"))
            ),
            "would run '_?io.open'",
        ),
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), "cannot be read as a PyTorch checkpoint"),
        (
            lambda file: write_reference_checkpoint(file, state_dict={"flow.weight": torch.ones(3)}),
            "not the weights of the authors'",
        ),
        (lambda file: write_reference_checkpoint(file, state_dict=[1]), "no weights under 'state_dict'"),
        (lambda file: file.write_bytes(file.read_bytes()[:5000]), "cannot be read as a PyTorch checkpoint"),
        (lambda file: file.write_text("<html>Quota exceeded</html>"), "cannot be read as a PyTorch checkpoint"),
    ],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_convert_rejects_invalid_checkpoint_without_executing_or_writing(tmp_path, corrupt_file, message, zipped):
    write_reference_checkpoint(file := tmp_path / "x.pth.tar", zipped=zipped)
    corrupt_file(file)
    with pytest.raises(InputError, match=f"x.pth.tar: .*{message}"):
        tm.convert(file, tmp_path / "model.safetensors")
    assert list(tmp_path.iterdir()) == [file]


def test_converted_model_is_invariant_to_padding_and_intensity_scale(tmp_path):
    write_reference_checkpoint(tmp_path / "x.pth.tar")
    model = tm.convert(tmp_path / "x.pth.tar", tmp_path / "model.safetensors")
    scans = [np.pad(np.random.default_rng(seed).uniform(0.2, 0.44, (20, 50, 80)), 2) for seed in (0, 1)]
    scans = [np.pad(scan, ((4, 4), (5, 5), (6, 6))).astype(np.float32) for scan in scans]
    points = nibabel.affines.apply_affine(LIA_AFFINE, np.argwhere(scans[0])[::50])
    baseline = tm.register(*(nibabel.Nifti1Image(scan, LIA_AFFINE) for scan in scans), stages=f"model:{model}")
    padding, padded_affine = ((9, 30), (0, 7), (21, 2)), LIA_AFFINE.copy()
    padded_affine[:3, 3] = nibabel.affines.apply_affine(LIA_AFFINE, (-9, 0, -21))
    actual = tm.register(
        *(nibabel.Nifti1Image(3000 * np.pad(scan, padding), padded_affine) for scan in scans), stages=f"model:{model}"
    )
    expected = baseline.transform.map_points(points)
    assert np.abs(expected - points).mean() > 0.2
    np.testing.assert_allclose(actual.transform.map_points(points), expected, atol=0.02)
