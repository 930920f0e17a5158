"""Images with missing or complex values, undeclared units or a wrong size in the header."""

import gzip

import nibabel as nib
import numpy as np
import pytest
import torch

import transmorph as tm
from transmorph.errors import InputError, InputWarning
from transmorph.io.images import read_grid, read_image
from transmorph.workflows.register.inputs import RegistrationInputs

VALUES = np.random.default_rng(0).random((8, 9, 10))


def save_nifti(path, values, spacing=1.0):
    nib.save(nib.Nifti1Image(values, np.diag([spacing] * 3 + [1])), path)
    return path


@pytest.mark.parametrize("fill", [np.float64(-1.79e308), np.finfo(np.float32).min, np.float32(9.96921e36)])
def test_fill_value_is_missing(tmp_path, fill):
    values, expected = VALUES.astype(fill.dtype), VALUES.astype(fill.dtype)
    values[:3], expected[:3] = fill, np.nan
    image = read_image(save_nifti(tmp_path / "a.nii", values))
    np.testing.assert_array_equal(image.numpy(), expected, strict=True)
    resampled = tm.resample(image, image.grid).numpy()
    assert resampled.min() >= 0 and resampled.max() <= 1


def test_resample_treats_float32_overflow_as_missing(oblique_grid):
    data = torch.ones(1, *oblique_grid.shape, dtype=torch.float64)
    data[0, 4, 4, 4] = -1.79e308
    actual = tm.resample(tm.Image(data, oblique_grid), oblique_grid)
    np.testing.assert_allclose(actual.data, data.clamp(min=0), atol=1e-4)


def test_series_mean_skips_all_nan_frame(tmp_path):
    path = save_nifti(tmp_path / "a.nii", np.stack((VALUES, np.nan * VALUES, 3 * VALUES), axis=3))
    with pytest.warns(InputWarning, match="their mean is registered"):
        fixed, _, _ = RegistrationInputs(path, path).read_pair()
    np.testing.assert_allclose(fixed.metric_image.numpy(), 2 * VALUES, rtol=1e-6)


def test_motion_reports_all_nan_frame_as_unmeasured(oblique_grid, create_smooth_image):
    grid = oblique_grid.resized((24, 26, 22))
    data = create_smooth_image(grid).data.repeat(3, 1, 1, 1)
    data[0] = torch.nan
    with pytest.warns(InputWarning, match="1 of 3 frames"):
        assert tm.motion(tm.Image(data, grid)).metrics["unmeasured_frames"] == [0]


def test_register_names_undeclared_metres(tmp_path):
    paths = save_nifti(tmp_path / "mm.nii", VALUES), save_nifti(tmp_path / "metres.nii", VALUES, 0.001)
    for fixed, moving in (paths, paths[::-1]):
        with pytest.raises(InputError, match=r"metres\.nii is 0\.00896 mm wide, but .*mm\.nii is 8\.96 mm .* metres"):
            tm.register(fixed, moving)


def test_read_image_names_complex_data(tmp_path):
    with pytest.raises(InputError, match=r"a\.nii: the voxels are complex numbers \(complex64\)"):
        read_image(save_nifti(tmp_path / "a.nii", VALUES.astype(np.complex64)))


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_read_grid_rejects_truncated_nifti_before_allocation(tmp_path, name):
    header = nib.Nifti1Header()
    header.set_data_shape((1200, 1200, 1200))
    header.set_sform(np.eye(4), "scanner")
    content = header.binaryblock + bytes(999)
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    with pytest.raises(InputError, match=rf"{name}: the file is shorter than its header says \(1200 x 1200 x 1200"):
        read_grid(tmp_path / name)
