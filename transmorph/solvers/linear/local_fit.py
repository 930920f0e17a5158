"""A local linear fit on contrast-invariant descriptors, for images that share few edges, such as MR and ultrasound."""

import numpy as np

from transmorph.geometry.transform import Affine, Transform
from transmorph.losses import MSE
from transmorph.preprocessing.descriptors import compute_descriptor_pair, select_source_spacing
from transmorph.solvers.auto.analysis import PairAnalysis
from transmorph.solvers.auto.parametric import plan_linear_spacings, should_swap_images
from transmorph.solvers.linear.gauss_newton import LinearLevelSolver
from transmorph.stage import ImagePair

_ITERATIONS = 15  # Per level.
_INITIAL_STEP_VOXELS = 0.4


def fit_descriptors_locally(pair: ImagePair, initial_transform: Transform, transform_type: str) -> Transform:
    """Descend from a transform to the nearest optimum, without a search that could find a false match.

    Args:
        pair: the images.
        initial_transform: the fixed-to-moving transform to start from.
        transform_type: `translation` or `rigid`.

    Returns:
        The complete fixed-to-moving transform.
    """
    fixed, moving = PairAnalysis(pair, initial_transform).restrict_to_shared_anatomy()
    transform = initial_transform
    if is_swapped := isinstance(transform, Affine) and should_swap_images(fixed, moving):
        fixed, moving, transform = moving, fixed, transform.inverse()
    for spacing_mm in plan_linear_spacings(fixed.grid, pair.resolution_mm):
        source_mm = select_source_spacing(fixed.grid, spacing_mm, pair.resolution_mm)
        sources = fixed.get_level(source_mm), moving.get_level(source_mm)
        solver = LinearLevelSolver(
            MSE(), *compute_descriptor_pair(*sources, transform, fixed.grid.coarsened(spacing_mm))
        )
        (update,), _ = solver(np.eye(4)[None], transform_type, _ITERATIONS, _INITIAL_STEP_VOXELS)
        transform = Affine(update).then(transform)
    return transform.inverse() if is_swapped else transform
