import numpy as np
import torch

from tests.helpers.phantoms import create_random_tensor
from transmorph.ops.matching import compute_matching_maps


def test_matching_maps_match_numpy():
    fixed, moving = (create_random_tensor(1, 3, 6, 7, 5, seed=seed).numpy() for seed in (0, 1))
    gradient, difference = np.array(np.gradient((fixed + moving)[0] / 2, axis=(1, 2, 3))), (fixed - moving)[0]
    expected = np.stack([*(difference * gradient), (gradient**2).sum(0), difference**2]).sum(1)
    actual = compute_matching_maps(torch.from_numpy(fixed), torch.from_numpy(moving))[0]
    np.testing.assert_allclose(actual[:, 1:-1, 1:-1, 1:-1], expected[:, 1:-1, 1:-1, 1:-1], atol=1e-5)


def test_matching_maps_recover_translation_between_linear_images():
    ramp = torch.arange(9.0).view(1, 1, 1, 9, 1).expand(1, 1, 5, 9, 5)
    maps = compute_matching_maps(2 * ramp, 2 * (ramp - 0.3))[0, :, 2, 4, 2]
    torch.testing.assert_close(maps[:3] / maps[3], torch.tensor([0, 0.3, 0]))
