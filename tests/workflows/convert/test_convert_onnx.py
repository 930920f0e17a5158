"""ONNX export. It takes seconds, so a few small networks cover all layer types; a benchmark covers all networks."""

import json
from pathlib import Path

import nibabel
import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors
import torch
from typer.testing import CliRunner

import transmorph as tm
from tests.helpers.models import OPTIONAL_PYRAMID_LAYERS, PYRAMID_OPTIONS, create_perturbed_model
from tests.helpers.phantoms import create_random_tensor
from transmorph import errors
from transmorph.cli.main import app
from transmorph.workflows.convert import onnx_export

SINGLE_PASS_OPTIONS = {"passes": [1], "cues": False}


def assert_onnx_matches_network(path, network, names=("fixed", "moving")):
    session = onnxruntime.InferenceSession(path)
    assert [entry.name for entry in session.get_inputs()] == list(names)
    images = create_random_tensor(len(names), *session.get_inputs()[0].shape)
    with torch.no_grad():
        expected = network(*images)
    assert expected.displacement.abs().max() > 0.01
    actual = session.run(None, dict(zip(names, images.numpy(), strict=True)))
    for output, values in zip(session.get_outputs(), actual, strict=True):
        np.testing.assert_allclose(values, getattr(expected, output.name), atol=1e-5)
    return session


def test_convert_command_exports_onnx_with_metadata(tmp_path):
    model = create_perturbed_model(3, "diff", **SINGLE_PASS_OPTIONS, depths=[2], norm="instance", integration_steps=1)
    output_path = tmp_path / "a.onnx"
    model.save(tmp_path / "model.safetensors")
    nibabel.Nifti1Image(np.zeros((22, 28, 18), np.uint8), np.diag([2, 2, 2, 1])).to_filename(tmp_path / "scan.nii")
    result = CliRunner().invoke(
        app, ["convert", str(tmp_path), str(output_path), "--fixed", str(tmp_path / "scan.nii")]
    )
    assert (result.exit_code, result.stderr) == (0, "")
    assert "11x14x9 voxels of 4x4x4 mm, RAS" in result.stdout
    assert_onnx_matches_network(output_path, model.network)
    onnx_model = onnx.load(output_path)
    onnx.checker.check_model(onnx_model)
    assert [(entry.domain, entry.version) for entry in onnx_model.opset_import] == [("", 20)]
    with safetensors.safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert {entry.key: entry.value for entry in onnx_model.metadata_props} == file.metadata()
    assert json.loads(onnx_model.metadata_props[0].value)["preprocessing"]["spacing"] == [4, 4, 4]
    assert "4 x 4 x 4 mm" in onnx_model.doc_string
    assert str(Path(tm.__file__).parent).encode() not in output_path.read_bytes()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("affine", SINGLE_PASS_OPTIONS),
        ("voxelmorph", {"passes": [2]}),
        ("pyramid", PYRAMID_OPTIONS | OPTIONAL_PYRAMID_LAYERS),
    ],
)
def test_2d_onnx_export_matches_network(tmp_path, name, options):
    model, names = create_perturbed_model(2, name, **options), ("fixed", "moving", "overlap")
    model.save(tmp_path / "model.safetensors")
    output_path = tm.convert(
        tmp_path / "model.safetensors", tmp_path / "a.onnx", settings={"shape": (13, 10), "overlap": True}
    )
    session = assert_onnx_matches_network(output_path, tm.load_model(tmp_path), names)
    assert len(session.get_outputs()) == 1 + (name == "affine")


def test_bundled_model_is_exported_by_name_with_training_shape(tmp_path, monkeypatch):
    exported_shapes = []
    monkeypatch.setattr(onnx_export, "write_onnx", lambda model, path, shape, overlap: exported_shapes.append(shape))
    assert CliRunner().invoke(app, ["convert", "brain", str(tmp_path / "brain.ONNX")]).exit_code == 0
    assert exported_shapes == [(120, 120, 90)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "does not record the size"),
        ({"settings": ["shape=96,96"]}, "must be 3 integers"),
        ({"settings": ["shape=9000,9000,9000"]}, r"at most \d+ voxels"),
        ({"settings": ["size=9,9,9"]}, "Unknown setting 'size'"),
        ({"settings": ["shape=9,9,9", "overlap=no"]}, "true or false"),
        ({"fixed": tm.Image.from_array(np.zeros((9, 9)), np.eye(4))}, "is 2-D, but the model is 3-D"),
        ({"inverse": True}, "Omit the other options"),
        ({"settings": ["shape=9,9,9"]}, "pip install onnx onnxscript"),
    ],
)
def test_onnx_export_rejects_invalid_options_without_writing(tmp_path, monkeypatch, options, message):
    monkeypatch.setattr(errors, "find_spec", lambda module: None)
    create_perturbed_model().save(tmp_path / "model.safetensors")
    with pytest.raises(tm.InputError, match=message):
        tm.convert(tmp_path, tmp_path / "a.onnx", **options)
    assert [file.name for file in tmp_path.iterdir()] == ["model.safetensors"]
