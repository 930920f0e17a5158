"""The refinement of a network's prediction by the dense solver."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from transmorph.geometry.grid import Grid
from transmorph.geometry.image import Image
from transmorph.geometry.transform import DisplacementFieldTransform, Transform, compose_transforms
from transmorph.ops.filter import smooth_gaussian
from transmorph.ops.resize import resize_antialiased
from transmorph.preprocessing.pyramid import ImagePyramid, resample_mask
from transmorph.registration.learned.field_fusion import compute_low_pass, fuse_displacements
from transmorph.solvers.dense.stage import Dense
from transmorph.solvers.folding import remove_folding
from transmorph.stage import ImagePair, StageResult

_MAX_NETWORK_WEIGHT = 0.6  # Reached where the network's and the solver's displacements are equal.
_LOW_PASS_SIGMA_VOXELS = 6.0  # Of the network's field, before it initializes the solver.
_CAPTURE_RANGE_VOXELS = 2.0  # The RMS length of a low-pass filtered field that the solver finds by itself.
_AGREEMENT_SCALE_VOXELS = 1.4  # The distance up to which both displacements describe the same correspondence.
_DISTANCE_SIGMA_VOXELS = 2.0  # The neighbourhood over which that distance is averaged.
_FINER_GRID_RATIO = 0.75  # The solver's grid counts as finer below this multiple of the network's spacing.


@dataclass(frozen=True)
class RefinementStage:
    """Optimize a network's field on the pair, and keep it as a prior.

    The solver starts from the low-pass filtered field, since it would otherwise keep every anatomical fold that the
    network had matched to a neighbouring one. Between images of one contrast, its last level also starts from the
    unfiltered field, and each region takes the better of the two results. Where that and the network's field describe
    the same correspondence at the model's spacing, their errors are independent, so they are averaged.

    Attributes:
        solver: the dense stage that follows the network.
        model_spacing_mm: the spacing that the network was trained on, if its field is finer.
    """

    solver: Dense
    model_spacing_mm: float = 0.0

    @property
    def name(self) -> str:
        return self.solver.name

    def __call__(self, pair: ImagePair, initial_transform: Transform) -> StageResult:
        network_field, *other_components = initial_transform.components
        if self.solver.restrict or not isinstance(network_field, DisplacementFieldTransform):
            return self.solver(pair, initial_transform)
        base_transform = compose_transforms(other_components)
        spacing_mm = max(network_field.grid.min_spacing, self.model_spacing_mm)
        low_pass = DisplacementFieldTransform(
            compute_low_pass(network_field.vectors.to(pair.device), _LOW_PASS_SIGMA_VOXELS * spacing_mm)
        )
        # A small field is omitted, since only a linear initial transform admits the same-subject model.
        is_small = low_pass.vectors.data.square().sum(0).mean().sqrt() < _CAPTURE_RANGE_VOXELS * spacing_mm
        result = self.solver(pair, base_transform if is_small else low_pass.then(base_transform))
        if result.diagnostics["model"] == "same-subject":  # It is more precise than a network.
            return result
        if result.diagnostics.get("kept") == "nothing":
            return replace(result, transform=initial_transform)

        solver_field = result.transform.components[0]
        assert isinstance(solver_field, DisplacementFieldTransform)
        grid = solver_field.grid
        displacement = result.transform.then(base_transform.inverse()).shift_on(grid, pair.device)
        if result.diagnostics["metric"] == "lncc":  # Across contrasts, a higher similarity is no evidence.
            last_level = result.diagnostics["levels"][-1]
            schedule = {name: last_level[name] for name in ("iterations", "gradient_sigma", "field_sigma")}
            last_solver = replace(self.solver, metric="lncc", shrink_factors=last_level["shrink_factor"], **schedule)
            alternative = last_solver(pair, initial_transform).transform.then(base_transform.inverse())
            fixed, moving = _get_matched_levels(pair, last_level["shrink_factor"], result.maps.get("unmatched"))
            fields = displacement, alternative.shift_on(grid, pair.device)
            displacement = fuse_displacements(fixed, moving, *fields, base_transform)
        if grid.min_spacing >= _FINER_GRID_RATIO * spacing_mm:  # On a finer grid, the solver is the more precise.
            predicted = network_field.shift_on(grid, pair.device)
            displacement = _blend_displacements(displacement, predicted, grid, spacing_mm)
        field = DisplacementFieldTransform.from_displacement(remove_folding(displacement, grid.spacing), grid)
        return replace(result, transform=field.then(base_transform))


def _get_matched_levels(
    pair: ImagePair, shrink_factor: float, unmatched: Image | None
) -> tuple[ImagePyramid, ImagePyramid]:
    """Return a level of the fixed and of the moving image. The first has zero weight in the `unmatched` regions."""
    fixed, moving = (pyramid.get_level(shrink_factor * pair.resolution_mm) for pyramid in (pair.fixed, pair.moving))
    return fixed.multiply_weight(1 - resample_mask(unmatched, fixed.grid)) if unmatched else fixed, moving


def _blend_displacements(solved: Tensor, predicted: Tensor, grid: Grid, network_spacing_mm: float) -> Tensor:
    """Move `solved` toward `predicted` by a Gaussian of their local distance. Both are in the voxels of `grid`."""
    difference, half_grid = predicted - solved, grid.coarsened(2 * network_spacing_mm)
    axis_scales = solved.new_tensor(grid.spacing / min(network_spacing_mm, grid.min_spacing)).view(3, 1, 1, 1)
    squared_distance = (difference * axis_scales).square().sum(1, keepdim=True)
    sigmas = np.minimum(_DISTANCE_SIGMA_VOXELS * network_spacing_mm / half_grid.spacing, 1)
    squared_distance = smooth_gaussian(resize_antialiased(squared_distance, half_grid.shape), sigmas)
    weight = _MAX_NETWORK_WEIGHT * (-squared_distance / (2 * _AGREEMENT_SCALE_VOXELS**2)).exp()
    return solved.addcmul(resize_antialiased(weight, grid.shape), difference)
