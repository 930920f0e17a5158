from dataclasses import replace

import pytest

from transmorph.io.images import read_image
from transmorph.preprocessing.hounsfield import is_ct


@pytest.mark.parametrize("name", ["lung_ct/fixed_image.mha", "formats/dicom/series_tilt_uneven/14.dcm"])
def test_is_ct_accepts_chest_and_head_ct(shared, name):
    assert is_ct(read_image(shared / "data" / name))


@pytest.mark.parametrize("name", ["ixi/012_image", "chaos/01_image", "brain_t1_epi/t1", "brain_t1_epi/t2_epi"])
def test_is_ct_rejects_mri_rescaled_to_hounsfield_range(shared, name):
    image = read_image(shared / "data" / f"{name}.nii.gz")
    for range_width in (900, 1100, 1300, 1450, 1600, 2000, 3000):
        rescaled = replace(image, data=image.data.float() * (range_width / image.intensity_statistics[0].high) - 1000)
        assert not is_ct(rescaled)
