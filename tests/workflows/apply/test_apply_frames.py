from types import SimpleNamespace

import numpy as np
import pytest
import SimpleITK as sitk

import transmorph as tm
from tests.helpers.phantoms import create_head_phantom, create_oblique_grid
from tests.helpers.timeseries import create_head_series, create_rigid_matrix, create_trajectory
from transmorph.errors import InputError
from transmorph.geometry.grid import Grid, create_affine_matrix
from transmorph.geometry.random import create_random_field
from transmorph.io.transforms.series import write_frame_transforms

EPI = create_oblique_grid((18, 20, 16), (4.0, 3.6, 4.6))
ATLAS = Grid((20, 22, 18), create_affine_matrix(3.0, EPI.centre - 30))


@pytest.fixture
def case(tmp_path):
    matrices = create_trajectory(3, EPI)
    write_frame_transforms(map(tm.Affine, matrices), tmp_path / "motion", EPI, EPI)
    tm.write_transform(tm.Affine(create_rigid_matrix(EPI, (4, 0, 7), (2, -3, 1))), tmp_path / "to_t1.tfm")
    field = create_random_field(ATLAS.resized((9, 10, 8)), np.random.default_rng(0), rms_mm=2, smoothness_mm=15)
    tm.write_transform(field, tmp_path / "to_atlas.h5", ATLAS, ATLAS)
    return SimpleNamespace(motion=tmp_path / "motion", series=create_head_series(matrices, EPI))


def test_per_frame_chain_matches_itk_composite(case, tmp_path):
    shared_transforms = [tmp_path / "to_t1.tfm", tmp_path / "to_atlas.h5"]
    actual = tm.read_image(tm.apply([case.motion, *shared_transforms], case.series, tmp_path / "out.nii", fill=0))
    assert actual.time_step == 2.5
    tm.write_image(create_head_phantom(ATLAS)[0], tmp_path / "atlas.nii")
    for index, file in enumerate(sorted((case.motion / "transforms").iterdir())):
        tm.write_image(tm.Image(case.series.data[[index]], EPI), tmp_path / "frame.nii")
        composite = sitk.CompositeTransform([sitk.ReadTransform(str(link)) for link in (file, *shared_transforms)])
        expected = sitk.Resample(*(sitk.ReadImage(tmp_path / name) for name in ("frame.nii", "atlas.nii")), composite)
        np.testing.assert_allclose(actual.data[index], sitk.GetArrayFromImage(expected).T, atol=0.1)


def test_inverse_maps_single_image_to_every_frame(case):
    labels = create_head_phantom(EPI)[1]
    frames = tm.apply(case.motion, labels, inverse=True)
    assert frames.data.dtype == labels.data.dtype
    for index, file in enumerate(sorted((case.motion / "transforms").iterdir())):
        np.testing.assert_array_equal(frames.data[index], tm.apply(file, labels, inverse=True).data[0])


def test_sparse_first_frame_is_not_detected_as_labels(case):
    counts = case.series.data.short()
    counts[0] = 0
    counts[0, 9, 9, 9] = 1
    assert tm.apply(case.motion, tm.Image(counts, EPI)).data.is_floating_point()


def test_per_frame_transforms_reject_mismatched_inputs(case, tmp_path):
    with pytest.raises(InputError, match=r"has 2 frames, but .* has transforms for 3"):
        tm.apply(case.motion, tm.Image(case.series.data[:2], EPI))
    for invalid_call in (
        lambda: tm.apply(case.motion, np.zeros((1, 3))),
        lambda: tm.apply(case.motion, case.series, header_only=True),
        lambda: tm.convert(case.motion, tmp_path / "warp.nii.gz"),
    ):
        with pytest.raises(InputError, match=r"for each frame of a series\. Name one, as .*frame_0000\.h5"):
            invalid_call()
    write_frame_transforms([tm.Affine()] * 2, tmp_path / "short", EPI, EPI)
    with pytest.raises(InputError, match="different numbers of frames"):
        tm.apply([case.motion, tmp_path / "short"], case.series)
    (case.motion / "transforms" / "frame_0001.h5").unlink()
    with pytest.raises(InputError, match=r"frame_0001\.h5: this frame's transform is missing"):
        tm.apply(case.motion, case.series)
