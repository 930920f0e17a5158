"""The `features` stage: keypoint matching with RANSAC."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from transmorph.errors import InputError, InputWarning
from transmorph.geometry.transform import Transform
from transmorph.solvers.choices import validate_variant
from transmorph.solvers.initialization import keypoints
from transmorph.solvers.initialization.keypoints import Keypoints
from transmorph.solvers.initialization.point_fit import (
    LINEAR_MODELS,
    fit_linear_model,
    is_model_determined,
    transform_points,
)
from transmorph.solvers.initialization.resampling import IsotropicImage, resample_isotropic_pair
from transmorph.stage import ImagePair, StageResult

_VOXEL_COUNT = {2: 250_000, 3: 300_000}
_INLIER_TOLERANCE = 0.02  # Fraction of the image's edge length. It allows for nonlinear effects such as perspective.
_MIN_TOLERANCE_VOXELS = 1.5
_MIN_INLIER_COUNT = 8
_RANSAC_MATCH_COUNT = 150  # RANSAC samples from this many of the best matches.
_MAX_SCALE, _MAX_LOG_SCALE_RANGE = 4, 0.2  # Of the ratios of corresponding distances in a RANSAC sample.

_EXTRACTORS_2D: dict[str, Callable[[np.ndarray, int], Keypoints]] = {
    "sift": keypoints.extract_sift_features,
    "orb": keypoints.extract_orb_features,
    "hog": partial(keypoints.extract_hog_features, detector=keypoints.detect_harris_corners),
}


@dataclass(frozen=True)
class Features:
    """A linear transform fitted to matched keypoints. docs/guides/stages.md lists the variants.

    It requires similar contrasts, but neither a complete field of view nor an initial alignment.

    Attributes:
        variant: the detector and descriptor, one of `VARIANTS`; `auto` is `sift` in 2-D and `harris` in 3-D.
        model: `affine`, `similarity`, `rigid` or `translation`.
        points: the maximum number of keypoints per image, from 50 to 5000.
        name: the stage's name in the results.
    """

    VARIANTS: ClassVar[tuple[str, ...]] = ("auto", "sift", "orb", "harris", "hessian", "hog")

    variant: str = "auto"
    model: str = "affine"
    points: int = 1000
    name: str = "features"

    def __post_init__(self) -> None:
        validate_variant("features", self.variant, self.VARIANTS)
        if self.model not in LINEAR_MODELS:
            raise InputError(f"The features stage has no model {self.model!r}. Choose from {', '.join(LINEAR_MODELS)}.")
        if not isinstance(self.points, int) or not 50 <= self.points <= 5000:
            raise InputError(f"points must be an integer from 50 to 5000, not {self.points!r}.")

    def validate_pair(self, pair: ImagePair) -> None:
        """Raise `InputError` if the variant is 2-D only and `pair` is 3-D."""
        if self.variant in _EXTRACTORS_2D and pair.fixed.grid.ndim == 3:
            raise InputError(
                f"features:{self.variant} requires 2-D images, but {pair.images[0].name} is 3-D. "
                "Use features:harris or features:hessian."
            )

    def __call__(self, pair: ImagePair, initial_transform: Transform) -> StageResult:
        frame, fixed, moving = resample_isotropic_pair(pair, initial_transform, _VOXEL_COUNT[pair.fixed.grid.ndim])
        source, target = _match_keypoints(self._extract_keypoints(fixed), self._extract_keypoints(moving))
        tolerance_mm = max(_INLIER_TOLERANCE * pair.fixed.grid.edge_length_mm, _MIN_TOLERANCE_VOXELS * fixed.spacing_mm)
        inliers = _find_inliers(source, target, tolerance_mm)
        diagnostics = {"matches": len(source), "inliers": int(inliers.sum())}
        source, target = source[inliers], target[inliers]
        if len(source) < _MIN_INLIER_COUNT:
            warnings.warn(
                f"{pair.images[0].name} and {pair.images[1].name} have too few features in common ({len(source)} "
                "inliers), so the features stage keeps the initial transform. If multimodal, use phase or moments.",
                InputWarning,
                stacklevel=2,
            )
            return StageResult(initial_transform, diagnostics | {"kept": "nothing"})
        transforms = {
            model: frame.to_world_affine(fit_linear_model(model, source, target)).then(initial_transform)
            for model in reversed(LINEAR_MODELS[LINEAR_MODELS.index(self.model) :])
            if is_model_determined(model, source)
        }
        _, transform = transforms.popitem()  # The most flexible model; the others are its fallbacks.
        return StageResult(transform, diagnostics, {"nothing": initial_transform} | transforms)

    def _extract_keypoints(self, image: IsotropicImage) -> Keypoints:
        """Return keypoints in frame coordinates, without those on the boundary of the field of view or the mask."""
        is_2d = image.values.ndim == 2
        variant = ("sift" if is_2d else "harris") if self.variant == "auto" else self.variant
        if variant in _EXTRACTORS_2D:
            positions, descriptors = _EXTRACTORS_2D[variant](image.values, self.points)
        else:
            detector = keypoints.detect_harris_corners if variant == "harris" else keypoints.detect_hessian_blobs
            uses_hog = is_2d and variant == "hessian"
            extract_features = keypoints.extract_hog_features if uses_hog else keypoints.extract_patch_features
            positions, descriptors = extract_features(image.values, self.points, detector)
        is_interior = image.is_interior(positions)
        return Keypoints(image.to_frame_coordinates(positions[is_interior]), descriptors[is_interior])


def _match_keypoints(fixed: Keypoints, moving: Keypoints) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of mutual nearest neighbors in descriptor space, sorted by Lowe's distance ratio."""
    if min(len(fixed.positions), len(moving.positions)) < 2:
        return fixed.positions[:0], moving.positions[:0]
    # One matrix product. scikit-image's `match_descriptors` is 20 times slower, and returns no ranking.
    squared_norms = (fixed.descriptors**2).sum(1)[:, None] + (moving.descriptors**2).sum(1)
    distances = np.maximum(squared_norms - 2 * fixed.descriptors @ moving.descriptors.T, 0)
    nearest = distances.argmin(1)
    indices = np.flatnonzero(distances.argmin(0)[nearest] == np.arange(len(nearest)))
    nearest_distance, second_distance = np.partition(distances[indices], 1)[:, :2].T
    indices = indices[np.argsort(nearest_distance / (second_distance + 1e-9), kind="stable")]
    matches = np.c_[fixed.positions[indices], moving.positions[nearest[indices]]]
    # A keypoint may have several descriptors, which produce duplicate matches.
    source, target = np.hsplit(matches[np.sort(np.unique(matches, axis=0, return_index=True)[1])], 2)
    return source, target


def _find_inliers(source: np.ndarray, target: np.ndarray, tolerance_mm: float) -> np.ndarray:
    """Fit a similarity transform to the best matches with RANSAC, and extend its inlier mask with affine refits."""
    from skimage.measure import ransac
    from skimage.transform import SimilarityTransform

    inliers, ndim = np.zeros(len(source), bool), source.shape[1]
    if len(source) < _MIN_INLIER_COUNT:
        return inliers

    def is_valid_sample(*sample: np.ndarray) -> bool:
        """Test whether a minimal sample's distances are long enough, and imply one plausible scale."""
        if len(sample[0]) > ndim:
            return True
        lengths = np.array([np.linalg.norm(points - np.roll(points, 1, 0), axis=1) for points in sample])
        if lengths.min() <= 2 * tolerance_mm:
            return False
        scales = lengths[1] / lengths[0]
        return bool(np.ptp(np.log(scales)) < _MAX_LOG_SCALE_RANGE and 1 / _MAX_SCALE < scales[0] < _MAX_SCALE)

    matches = source[:_RANSAC_MATCH_COUNT], target[:_RANSAC_MATCH_COUNT]
    options = {"is_data_valid": is_valid_sample, "max_trials": 3000, "stop_probability": 0.9999, "rng": 0}
    with warnings.catch_warnings(action="ignore"):  # `ransac` warns if there is no consensus, which the caller reports.
        _, consensus = ransac(matches, SimilarityTransform, ndim, tolerance_mm, **options)
    inliers[:_RANSAC_MATCH_COUNT] = False if consensus is None else consensus
    for _ in range(5):
        if inliers.sum() >= _MIN_INLIER_COUNT and is_model_determined("affine", source[inliers]):
            matrix = fit_linear_model("affine", source[inliers], target[inliers])
            errors = np.linalg.norm(transform_points(matrix, source) - target, axis=1)
            inliers = errors < min(tolerance_mm, 4 * np.median(errors[inliers]) + 0.05 * tolerance_mm)
    return inliers
