"""The stage that runs a trained network."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid
from transmorph.geometry.image import Image
from transmorph.geometry.transform import Affine, DisplacementFieldTransform, Transform
from transmorph.losses.base import to_3d_displacement
from transmorph.losses.regularization import validate_smoothness
from transmorph.networks.checkpoint.model import TrainedModel
from transmorph.networks.memory import memory_need
from transmorph.networks.registry import is_registered
from transmorph.networks.transmorph.bayes import TransMorphBayes
from transmorph.ops.inpaint import inpaint
from transmorph.ops.warp import view_as_volume, warp
from transmorph.preprocessing.network_input import NetworkPreprocessor
from transmorph.registration.learned.inputs import NetworkInputs
from transmorph.registration.learned.tiling import Tiling
from transmorph.runtime.memory import get_available_memory
from transmorph.runtime.precision import enable_inference_autocast
from transmorph.solvers.auto.acceptance import SUBJECTS, select_candidate, select_deformation
from transmorph.solvers.auto.analysis import PairAnalysis
from transmorph.solvers.auto.outliers import detect_outliers
from transmorph.solvers.auto.schedule import SCHEDULES
from transmorph.solvers.choices import resolve_choice
from transmorph.solvers.dense.exclusion import Exclusion, create_outlier_map
from transmorph.solvers.folding import remove_folding
from transmorph.solvers.linear.multistart import align_centroids
from transmorph.stage import ImagePair, StageResult

BYTES_PER_GB = 2**30
_DEFAULT_MEMORY_FRACTION = 0.8  # Of the available memory.
_MIN_ZOOM = 1.3  # The model spacing over the image spacing, along some axis, from which a pyramid runs finer.
_MAX_ZOOMED_VOXELS = 2**25  # More than a head at 0.7 mm.
_UNCERTAINTY_MAP_NAMES = ("transformation_uncertainty", "appearance_uncertainty")


@dataclass(frozen=True)
class NetworkStage:
    """Predict a transform with a trained network. A Bayesian network also yields uncertainty maps.

    Attributes:
        model: the network and its preprocessing.
        name: identifies the stage in progress reports and metrics.
        seed: seeds the Monte Carlo samples of a Bayesian network.
        memory: the memory limit in GB; by default a fraction of the available memory. Above it, a deformable network
            runs on tiles, and an affine one, which needs the full field of view, on a coarser grid.
        quality: a pyramid network continues down to the images' own spacing, unless this is `fast`.
        smoothness: the factor on the regularization weight of the training. Only a conditioned network uses it.
        subject: `same`, `different` or `auto`; it sets the evidence that a multimodal pyramid's deformation needs.
    """

    model: TrainedModel
    name: str = "model"
    seed: int = 0
    memory: float | None = None
    quality: str = "default"
    smoothness: float = 1.0
    subject: str = "auto"

    def __post_init__(self) -> None:
        object.__setattr__(self, "quality", resolve_choice("quality", self.quality, SCHEDULES))
        object.__setattr__(self, "smoothness", validate_smoothness(self.smoothness))
        object.__setattr__(self, "subject", resolve_choice("subject", self.subject, SUBJECTS))
        if self.memory is None:
            return
        if isinstance(self.memory, bool) or not isinstance(self.memory, int | float) or not 0 < self.memory < math.inf:
            raise InputError(f"model_memory must be a number of GB above 0, such as 4, not {self.memory!r}.")
        if not self._estimate_bytes((1,) * self.model.network.ndim):
            raise InputError(
                f"model_memory={self.memory:g} is for the built-in networks, whose memory use is known. Omit it."
            )

    def validate_pair(self, pair: ImagePair) -> None:
        """Reject `pair` if its dimension or channel count differs from the network's, or if it exceeds `memory`."""
        network, image = self.model.network.to(pair.device), pair.images[0]
        if (network.ndim, network.in_channels) != (image.grid.ndim, 2 * len(image.data)):
            raise InputError(
                f"{image.name} is {image.grid.ndim}-D with {len(image.data)} channel(s), but the model was trained on "
                f"{network.ndim}-D images with {network.in_channels // 2}. Use a model trained on such images, or none."
            )
        shape = self._select_preprocessor(pair).compute_network_grid(image.grid, image.name).shape[-network.ndim :]
        if not self.memory:
            return
        tile_gb = self._estimate_bytes(self._plan_tiles(shape, self.memory * BYTES_PER_GB).tile_shape) / BYTES_PER_GB
        if tile_gb > self.memory:
            raise InputError(
                f"model_memory={self.memory:g} is too low for even the smallest tiles of {image.name}. "
                f"Allow {math.ceil(100 * tile_gb) / 100:g} GB or more, or omit it."
            )

    @torch.no_grad()
    def __call__(self, pair: ImagePair, initial_transform: Transform) -> StageResult:
        network = self.model.network.eval().to(pair.device)
        if not network.matches_descriptors:
            return self._predict_transform(pair, initial_transform, pair.report_progress)
        # A first prediction shows which regions have no counterpart, or how two contrasts are related.
        is_monomodal = PairAnalysis(pair, initial_transform).is_monomodal()
        first_stage = self if is_monomodal else replace(self, quality="fast")
        result = first_stage._predict_transform(pair, initial_transform, lambda x: pair.report_progress(x / 2))
        predict_again = partial(
            self._predict_transform, pair, initial_transform, lambda x: pair.report_progress((1 + x) / 2)
        )
        if not is_monomodal:
            result = predict_again(transfer_field=result.transform.components[0])
        else:
            pyramids = pair.fixed, pair.moving
            if any(outliers := detect_outliers(pyramids, pair.resolution_mm, initial_transform, result.transform)):
                result = predict_again(outliers=outliers)
                outlier_map = create_outlier_map(outliers, pair.images[0].grid, result.transform)
                result = replace(result, maps={outlier_map.name: outlier_map})
        # Like the solver, the network explains part of the difference between two contrasts by motion.
        selected = select_deformation(pair, initial_transform, result.transform, self.subject)
        return replace(result, transform=selected.transform, diagnostics=result.diagnostics | selected.diagnostics)

    def _predict_transform(
        self,
        pair: ImagePair,
        initial_transform: Transform,
        on_progress: Callable[[float], None],
        transfer_field: Transform | None = None,
        outliers: Sequence[Image | None] = (None, None),
    ) -> StageResult:
        """Run the network once, without the user's excluded regions and each image's `outliers`.

        If `transfer_field` aligns the network's inputs, one is first mapped to the contrast of the other.
        """
        network, preprocessor = self.model.network, self._select_preprocessor(pair)
        full_grid = preprocessor.compute_network_grid(pair.images[0].grid)
        grid = preprocessor.crop_or_pad_grid(full_grid, pair.images[0])
        shape = grid.shape[-network.ndim :]
        tiling = self._plan_tiles(shape, self._compute_budget_bytes(pair, grid))
        diagnostics: dict[str, Any] = {
            "grid": list(grid.shape),
            "memory_need_gb": self._estimate_bytes(shape) / BYTES_PER_GB or None,
            "slabs": len(tiling),
        }
        if network.linear:
            return self._predict_affine(pair, initial_transform, grid, tiling, diagnostics)
        network.set_spacing(tuple(grid.spacing[-network.ndim :].tolist()))
        options: dict[str, Any] = {"smoothness": self.smoothness} if network.conditioned else {}
        if preprocessor is not self.model.preprocessing:
            options["zoom"] = np.divide(self.model.preprocessing.spacing, preprocessor.spacing).tolist()
        inputs = NetworkInputs.sample(preprocessor, pair, grid, initial_transform)
        exclusion = Exclusion(pair, (pair.fixed, pair.moving), outliers)
        if confidences := exclusion.sample_confidences(grid.positions, initial_transform):
            inputs = inputs.inpaint_regions(*confidences)
        if transfer_field:
            inputs, options["force_descriptors"] = inputs.transfer_contrast(grid, transfer_field), True
        predict_tile = partial(self._predict_tile, pair.device, on_progress, grid, options, len(tiling))
        output = tiling.map_and_blend(predict_tile, *inputs)
        del inputs
        displacement, maps = to_3d_displacement(output[:, : network.ndim]), {}
        if isinstance(network, TransMorphBayes):
            diagnostics["samples"] = network.sample_count
            maps = _create_uncertainty_maps(view_as_volume(output[:, network.ndim :]), grid, pair.images[0].grid)
        del output
        if confidences:
            fixed_confidence, moving_confidence = confidences
            displacement = inpaint(displacement, fixed_confidence * warp(moving_confidence, displacement))
        if len(tiling) > 1:  # Inconsistent tiles can fold in their overlap. Correcting them one by one saves memory.
            for region in tiling.tile_slices:
                displacement[region] = remove_folding(displacement[region], grid.spacing)
        if grid is not full_grid:  # Extrapolate beyond the crop, since a jump to zero would fold.
            displacement, grid = Image(displacement[0], grid).sample_at(full_grid.positions), full_grid
        if network.diffeomorphic or len(tiling) > 1:
            displacement = remove_folding(displacement, grid.spacing)
        transform = DisplacementFieldTransform.from_displacement(displacement, grid).then(initial_transform)
        return StageResult(transform, diagnostics, maps=maps)

    def _select_preprocessor(self, pair: ImagePair) -> NetworkPreprocessor:
        """Return the model's preprocessor, with the images' spacing along the axes on which a pyramid can use it."""
        trained = self.model.preprocessing
        if not self.model.network.zoomable or self.quality == "fast":
            return trained
        grid = trained.reorient_grid(pair.images[0].grid)
        spacing = np.maximum(grid.spacing[-trained.ndim :], pair.resolution_mm)
        voxel_count = np.prod(grid.extent[-trained.ndim :] / np.minimum(spacing, trained.spacing))
        spacing = np.minimum(spacing * max(voxel_count / _MAX_ZOOMED_VOXELS, 1) ** (1 / trained.ndim), trained.spacing)
        return replace(trained, spacing=tuple(spacing)) if (trained.spacing >= _MIN_ZOOM * spacing).any() else trained

    def _predict_tile(
        self,
        device: torch.device,
        on_progress: Callable[[float], None],
        grid: Grid,
        options: dict[str, Any],
        tile_count: int,
        tile_index: int,
        *inputs: Tensor,
    ) -> Tensor:
        """Return a tile's displacement; a Bayesian network appends its variance (mm²) and the warped image's."""

        def report_progress(fraction: float) -> None:
            on_progress((tile_index + fraction) / tile_count)

        network, (fixed, moving, overlap) = self.model.network, inputs
        report_progress(0)
        # A custom network may compute coordinates in ways that are inaccurate in half precision.
        with enable_inference_autocast(device) if is_registered(network) else nullcontext():
            if not isinstance(network, TransMorphBayes):
                return network(fixed, moving, overlap, **options).displacement
            mean, variance, image_variance = network.posterior(fixed, moving, overlap, self.seed, report_progress)
        squared_spacing = variance.new_tensor(grid.spacing[-network.ndim :] ** 2).view(-1, *[1] * network.ndim)
        variance_mm2 = (variance * squared_spacing).sum(1, keepdim=True)
        return torch.cat((mean, variance_mm2, image_variance.mean(1, keepdim=True)), 1)

    def _predict_affine(
        self, pair: ImagePair, initial_transform: Transform, grid: Grid, tiling: Tiling, diagnostics: dict[str, Any]
    ) -> StageResult:
        network, preprocessor = self.model.network, self.model.preprocessing
        initial_transform = _select_initial_transform(pair, initial_transform)
        if len(tiling) > 1:  # Downsample to the voxel count of one tile.
            shrink_factor = (grid.voxel_count / math.prod(tiling.tile_shape)) ** (1 / network.ndim)
            grid = grid.resized([max(int(length / shrink_factor), min(length, 2)) for length in grid.shape])
            preprocessor = replace(preprocessor, spacing=tuple(grid.spacing[-network.ndim :]))
        network.set_spacing(tuple(grid.spacing[-network.ndim :].tolist()))
        matrix = network(*NetworkInputs.sample(preprocessor, pair, grid, initial_transform)).matrix
        transform = _convert_to_world_affine(matrix[0], grid).then(initial_transform)
        # The fallback is needed since a network cannot detect its failure, and rarely improves on a preceding solver.
        fallbacks = {"start": initial_transform}
        return StageResult(transform, diagnostics | {"grid": list(grid.shape), "slabs": 1}, fallbacks)

    def _estimate_bytes(self, shape: tuple[int, ...]) -> int:
        """Return the network's memory use for an input of `shape`, or 0 if it is unknown."""
        return memory_need(self.model.network, shape) or 0

    def _compute_budget_bytes(self, pair: ImagePair, grid: Grid) -> float:
        if self.memory:
            return self.memory * BYTES_PER_GB
        # The images, their overlap and the output of up to 5 channels stay allocated at full size, in float32.
        resident_bytes = 4 * (self.model.network.in_channels + 6) * grid.voxel_count
        return _DEFAULT_MEMORY_FRACTION * get_available_memory(pair.device) - resident_bytes

    def _plan_tiles(self, shape: tuple[int, ...], budget_bytes: float) -> Tiling:
        return Tiling.from_constraint(shape, lambda tile: self._estimate_bytes(tile) <= max(budget_bytes, 0))


def _select_initial_transform(pair: ImagePair, transform: Transform) -> Transform:
    """In a first stage, also try aligning the centroids, since the headers can be offset by any distance."""
    if pair.has_initial_transform or transform is not pair.initial_transform or not isinstance(transform, Affine):
        return transform
    candidates = transform, align_centroids(pair, transform)
    return candidates[select_candidate(pair, candidates)]


def _convert_to_world_affine(matrix: Tensor, grid: Grid) -> Affine:
    """Convert a homogeneous matrix between voxel indices, which in 2-D omits the first axis of `grid`."""
    voxel_matrix = np.eye(4)
    voxel_matrix[-len(matrix) :, -len(matrix) :] = matrix.cpu().numpy()
    return Affine(grid.affine @ voxel_matrix @ grid.world_to_voxel)


def _create_uncertainty_maps(variances: Tensor, grid: Grid, fixed_grid: Grid) -> dict[str, Image]:
    """Return the standard deviations on `fixed_grid`: in mm, and as a fraction of the intensity range."""
    maps = {}
    for name, variance in zip(_UNCERTAINTY_MAP_NAMES, variances[0].split(1), strict=True):
        resampled = Image(variance, grid).sample_at(fixed_grid.positions)[0]
        maps[name] = Image(resampled.clamp_(min=0).sqrt_().cpu(), fixed_grid, name)
    return maps
