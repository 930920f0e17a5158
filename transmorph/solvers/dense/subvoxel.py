"""Subvoxel refinement between two images of one subject.

Local correlation has a wide capture range, but noise and blur bias its optimum, because it weights the faint tail of
a blurred edge as much as its center. Squared differences are unbiased if bias field, contrast and blur are fitted too.
"""

from dataclasses import dataclass

import torch

from transmorph.geometry.transform import Transform
from transmorph.ops.derivatives import compute_displacement_gradient, compute_edge_energy
from transmorph.ops.filter import smooth_gaussian
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.solvers.auto.analysis import PairAnalysis
from transmorph.solvers.dense.intensity_model import IntensityModel, compute_mean_and_difference, match_contrast
from transmorph.solvers.folding import create_diffeomorphic_transform
from transmorph.solvers.objective import displace_grid
from transmorph.stage import ImagePair, StageResult

# Relative to the robust range. A bias field changes which voxels exceed that range, and clipping them in one image
# only would be fitted as motion.
_MAX_VALUE = 3.0
_IMAGE_SIGMA_VOXELS = 0.8
_UPDATE_SIGMA_VOXELS = 1.25  # At a smoothness of 1.
_ITERATIONS, _MOMENTUM = 12, 0.7
_WARMUP_ITERATIONS = 2  # These fit only the intensity model, whose initial error would stay in the field.
_EDGE_ENERGY_EPS = 0.1  # Fraction of the mean squared gradient below which updates get shorter.


@dataclass(frozen=True)
class SubvoxelRefinement:
    """Demons-like refinement that smooths the updates but not the field. It leaves multimodal pairs unchanged.

    Attributes:
        smoothness: the factor on the sigma that smooths each update.
        name: the stage's name in the results.
    """

    smoothness: float = 2.0
    name: str = "settle"

    def __call__(self, pair: ImagePair, initial_transform: Transform) -> StageResult:
        if not PairAnalysis(pair, initial_transform).is_monomodal():
            return StageResult(initial_transform, {"kept": "nothing"})
        spacing_mm = pair.resolution_mm
        fixed, moving = (
            ImagePyramid.from_image(image, mask, pair.device, max_value=_MAX_VALUE)
            .limit_voxel_count(pair.max_voxel_count)
            .get_level(spacing_mm)
            for image, mask in zip(pair.images, pair.masks, strict=True)
        )
        grid, blur_sigma_mm = fixed.grid, _IMAGE_SIGMA_VOXELS * spacing_mm
        fixed, moving = match_contrast(fixed, moving, initial_transform, blur_sigma_mm)
        model = IntensityModel(pair.images, fixed, moving, initial_transform, blur_sigma_mm)
        sigmas = _UPDATE_SIGMA_VOXELS * self.smoothness * spacing_mm / grid.spacing
        displacement, step = torch.zeros(2, 1, 3, *grid.shape, device=pair.device)
        for iteration in range(-_WARMUP_ITERATIONS, _ITERATIONS):
            positions = initial_transform.map_positions(displace_grid(grid, displacement))
            mean, difference, weight = compute_mean_and_difference(*fixed.sample_pair(moving, positions))
            if iteration == -_WARMUP_ITERATIONS:
                edge_energy = smooth_gaussian(weight * compute_edge_energy(mean), sigmas)
                edge_energy += _EDGE_ENERGY_EPS * edge_energy.mean() + 1e-12
            residual = model.fit_residual(mean, difference, weight)
            if iteration < 0:
                continue
            # As in demons, a residual that no small displacement explains shortens the update.
            normalizer = edge_energy + smooth_gaussian(weight * residual.square(), sigmas)
            gradient = smooth_gaussian(compute_displacement_gradient(weight * residual, mean), sigmas)
            displacement += step.mul_(_MOMENTUM).addcdiv_(gradient, normalizer)
            pair.report_progress((iteration + 1) / _ITERATIONS)
        return StageResult(create_diffeomorphic_transform(displacement, grid).then(initial_transform))
