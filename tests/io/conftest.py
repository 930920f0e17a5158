import numpy as np
import pytest
import SimpleITK as sitk
import torch
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

from transmorph.geometry.grid import Grid, create_affine_matrix
from transmorph.geometry.image import Image
from transmorph.geometry.transform import Affine, DisplacementFieldTransform

ROTATION = Rotation.from_euler("xyz", (20, -35, 50), degrees=True).as_matrix()
GRIDS = {
    "oblique": Grid((13, 17, 11), create_affine_matrix(ROTATION * (1.5, 1.1, 2.4), (-11, 7, 23))),
    "flipped": Grid((12, 15, 9), create_affine_matrix([[0, 0, -2.5], [-1.2, 0, 0], [0, -1.4, 0]], (9, 31, -4))),
    "sheared": Grid((14, 12, 10), create_affine_matrix([[1.3, 0, 0], [0, 1.2, 0], [0, -0.4, 2.2]], (-8, -9, 40))),
    "one_slice": Grid((16, 19, 1), create_affine_matrix(ROTATION * (1.2, 0.9, 3), (5, -6, 7))),
    "coronal_slice": Grid((16, 1, 19), create_affine_matrix((-1.2, 2, 0.9), (5, -6, 7))),
}


@pytest.fixture(params=GRIDS)
def grid(request):
    return GRIDS[request.param]


@pytest.fixture
def oblique_grid():
    return GRIDS["oblique"]


@pytest.fixture
def create_smooth_image():
    """A factory for images of smooth noise with a standard deviation of 1."""

    def create_image(grid, channel_count=1, seed=0):
        values = gaussian_filter(np.random.default_rng(seed).normal(size=(channel_count, *grid.shape)), (0, 2, 2, 2))
        return Image(torch.from_numpy(values / values.std()).float(), grid)

    return create_image


@pytest.fixture
def create_deformation(create_smooth_image):
    """A factory for a field on a coarser, permuted grid, followed by an affine. A 2-D grid's plane is preserved."""

    def create_transform(grid):
        coarse_grid = grid.resized([length // 2 + 1 for length in grid.shape]).permute_axes((2, 0, 1))
        is_spatial_axis = torch.tensor([length > 1 for length in coarse_grid.shape]).view(3, 1, 1, 1)
        displacement = 0.3 * create_smooth_image(coarse_grid, 3, seed=1).data * is_spatial_axis
        perturbation = np.random.default_rng(2).normal(size=(4, 4)) * (0.04, 0.04, 0.04, 0.7)
        perturbation[[length == 1 for length in (*grid.shape, 1)]] = 0
        linear = Affine(grid.affine @ (np.eye(4) + perturbation) @ grid.world_to_voxel)
        return DisplacementFieldTransform.from_displacement(displacement[None], coarse_grid).then(linear)

    return create_transform


@pytest.fixture
def map_with_itk():
    """A function that maps RAS points with a SimpleITK transform, or with a file that SimpleITK reads."""

    def map_points(transform, points):
        oracle = transform if isinstance(transform, sitk.Transform) else sitk.ReadTransform(str(transform))
        ndim, mapped = oracle.GetDimension(), np.array(points, dtype=float)
        signs = np.array([-1.0, -1.0, 1.0])[:ndim]
        mapped[:, :ndim] = [signs * oracle.TransformPoint((signs * point).tolist()) for point in mapped[:, :ndim]]
        return mapped

    return map_points
