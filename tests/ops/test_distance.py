"""The distance transform of coarse masks against SciPy's."""

import numpy as np
import pytest
from scipy import ndimage

from transmorph.ops.distance import compute_mask_depth


@pytest.mark.parametrize("shape", [(11, 14, 9), (1, 14, 9), (11, 14, 1), (13, 7)])
@pytest.mark.parametrize("outside_fraction", [0, 0.02, 0.5])
def test_compute_mask_depth_matches_scipy(shape, outside_fraction):
    mask = outside_fraction <= np.random.default_rng(0).random(shape[::-1]).T
    mask.flat[3], spacing = False, np.array([0.7, 1.0, 3.2])[: len(shape)]
    expected = ndimage.distance_transform_edt(mask, spacing)
    np.testing.assert_allclose(compute_mask_depth(mask, spacing), expected, rtol=1e-12)
