"""In-memory SimpleITK and nibabel images. tests/monai has MONAI's."""

import sys
from dataclasses import replace

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch

import transmorph as tm
from tests.helpers.library_images import OBLIQUE_GRID, assert_same_image, assert_workflows_accept
from tests.helpers.phantoms import create_random_tensor


def test_workflows_accept_simpleitk_images(tmp_path):
    assert_workflows_accept(sitk.ReadImage, tmp_path)


@pytest.mark.parametrize(("channel_count", "time_step"), [(1, None), (2, None), (4, 1.5)])
def test_converted_images_keep_values_and_world_positions(channel_count, time_step, tmp_path):
    data = (100 * create_random_tensor(channel_count, *OBLIQUE_GRID.shape)).long()
    image, index = tm.Image(data, OBLIQUE_GRID, time_step=time_step), (3, 5, 7)
    expected_point, expected_values = (OBLIQUE_GRID.affine @ (*index, 1))[:3], data[:, *index].tolist()

    itk_image = image.to_simpleitk()
    itk_index = (*index, 0)[: itk_image.GetDimension()]
    np.testing.assert_allclose(itk_image.TransformIndexToPhysicalPoint(itk_index)[:3], expected_point * (-1, -1, 1))
    assert np.ravel(itk_image[itk_index])[0] == expected_values[0]
    nibabel.save(image.to_nibabel(), tmp_path / "image.nii")
    nifti_image = nibabel.load(tmp_path / "image.nii")
    np.testing.assert_allclose(nibabel.affines.apply_affine(nifti_image.affine, index), expected_point, atol=1e-4)
    assert np.ravel(nifti_image.dataobj[index]).tolist() == expected_values

    for converted in (itk_image, image.to_nibabel()):
        actual = tm.read_image(converted)
        assert_same_image(actual, image)
        assert actual.data.dtype == torch.int64
        assert time_step is None or actual.time_step == time_step  # NIfTI's fourth axis always has a step.
        assert not np.shares_memory(actual.numpy(), image.numpy())


def test_2d_colour_image_stays_2d_and_colour():
    original = sitk.GetImageFromArray(np.arange(60, dtype=np.uint8).reshape(4, 5, 3), isVector=True)
    original.SetSpacing((0.5, 2))
    original.SetOrigin((7, -3))
    image = tm.read_image(original)
    assert image.colour and image.grid.shape == (5, 4, 1)
    actual = image.to_simpleitk()
    assert (actual.GetSpacing(), actual.GetOrigin(), sitk.Hash(actual)) == ((0.5, 2), (7, -3), sitk.Hash(original))
    assert replace(image, data=image.data[:1], colour=False).to_nibabel().shape == (5, 4)


def test_missing_monai_raises_input_error_with_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "monai", None)
    with pytest.raises(tm.InputError, match=r"pip install monai 'torch<2\.16'"):
        tm.create_network("monai-regunet")
