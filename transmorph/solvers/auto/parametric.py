"""Data-dependent decisions of the linear, polynomial and B-spline stages."""

import torch

from transmorph.geometry.grid import Grid
from transmorph.geometry.transform import Transform
from transmorph.losses import Similarity
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.solvers.metrics import create_similarity

MIN_VARIANCE = 1e-4  # The variance floor of local correlation in these stages, for intensities in [0, 1].

_MIN_IDENTITY_CORRELATION = 0.97  # Pearson correlation above which two aligned images count as equal.
_MAX_VOLUME_RATIO = 2  # Fixed over moving field of view. Above it, the linear solver swaps the images.
_MAX_EDGE_LENGTH_RATIO = 1.5  # Moving over fixed edge length. Above it, the fixed image is a partial view.
_SEARCH_LEVEL_VOXELS = {2: 28, 3: 14}  # Edge length of the coarsest linear level, by number of dimensions.
_LINEAR_LEVEL_COUNT = {2: 4, 3: 3}
_MIN_LINEAR_SHRINK_FACTOR = {2: 1, 3: 1.5}
# The finest level adds no detail if its spacing, or the finest useful one, exceeds this fraction of the previous one.
_MAX_SPACING_RATIO, _MIN_USEFUL_SHRINK_FACTOR = 0.8, 1.5

_BENDING_WEIGHT = 0.02  # Relative to the similarity's gradient, at a smoothness of 1.
_MULTIMODAL_BENDING_FACTOR = 8  # Multimodal images differ by more than motion.
_POINTWISE_BENDING_FACTOR = 4  # A pointwise metric does not average noise over a window.


def select_linear_metric(
    metric: str | Similarity,
    fixed: ImagePyramid | None = None,
    moving: ImagePyramid | None = None,
    transform: Transform | None = None,
) -> Similarity:
    """Select the similarity for a global transform.

    Args:
        metric: the requested similarity, its name, or `auto`.
        fixed: a level of the fixed image, once the images are approximately aligned.
        moving: the corresponding level of the moving image.
        transform: the transform that aligns them.

    Returns:
        The similarity. Local correlation is in its unbiased form only for aligned images that are nearly equal.
    """
    if metric in ("auto", "lncc") and fixed and moving and transform:
        values, warped, weight = fixed.warp_moving(moving, transform)
        samples = torch.stack((values.flatten(), warped.flatten()))
        covariance = torch.cov(samples, correction=0, aweights=weight.expand_as(values).flatten() + 1e-9)
        if covariance[0, 1] > _MIN_IDENTITY_CORRELATION * (covariance[0, 0] * covariance[1, 1]).sqrt():
            # The unbiased form is exact for equal images, where the biased form would shrink a blob.
            return create_similarity("lncc", min_variance=MIN_VARIANCE)
    # Two constant regions must not score as a match, or the search would align the backgrounds.
    return create_similarity(metric, min_variance=MIN_VARIANCE, unbiased=False)


def should_swap_images(fixed: ImagePyramid, moving: ImagePyramid) -> bool:
    """Return whether the unmasked field of view of `moving` is so much smaller that the solver should sample it."""
    fixed_volume, moving_volume = (
        image.grid.edge_length_mm**image.grid.ndim * (1 if image.weight is None else image.weight.mean().item())
        for image in (fixed, moving)
    )
    return fixed_volume > _MAX_VOLUME_RATIO * moving_volume


def is_partial_view(fixed_grid: Grid, moving_grid: Grid) -> bool:
    """Return whether `fixed_grid` is so much smaller than `moving_grid` that the centroids do not correspond."""
    return moving_grid.edge_length_mm > _MAX_EDGE_LENGTH_RATIO * fixed_grid.edge_length_mm


def plan_linear_spacings(grid: Grid, resolution_mm: float) -> list[float]:
    """Plan the levels of the linear solver.

    Args:
        grid: the fixed grid.
        resolution_mm: the finest spacing that both images support.

    Returns:
        The spacings in mm, from coarse to fine.
    """
    coarsest_mm = grid.edge_length_mm / _SEARCH_LEVEL_VOXELS[grid.ndim]
    spacings_mm = [coarsest_mm / 2**index for index in range(_LINEAR_LEVEL_COUNT[grid.ndim])]
    spacings_mm[-1] = max(spacings_mm[-1], _MIN_LINEAR_SHRINK_FACTOR[grid.ndim] * resolution_mm)
    if max(spacings_mm[-1], _MIN_USEFUL_SHRINK_FACTOR * resolution_mm) > _MAX_SPACING_RATIO * spacings_mm[-2]:
        spacings_mm.pop()
    return spacings_mm


def configure_bspline(
    metric: str | Similarity, smoothness: float, is_monomodal: bool
) -> tuple[str | Similarity, float]:
    """Select the similarity and the regularization strength of the B-spline stage.

    Args:
        metric: the requested similarity, its name, or `auto`.
        smoothness: the stage's option, whose square multiplies the bending energy.
        is_monomodal: whether the images have the same contrast.

    Returns:
        The similarity or its name, and the weight of the bending energy relative to the similarity's gradient.
    """
    if metric == "auto":
        metric = "lncc" if is_monomodal else "mi"
    weight = _BENDING_WEIGHT * smoothness**2 * (1 if is_monomodal else _MULTIMODAL_BENDING_FACTOR)
    return metric, weight * (_POINTWISE_BENDING_FACTOR if create_similarity(metric).pointwise else 1)
