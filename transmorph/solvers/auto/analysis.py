"""The analysis of an image pair that all stages, the verdict and the uncertainty estimate share."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from transmorph.geometry.transform import Transform
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.solvers.auto import masking, modality, sharpness
from transmorph.stage import COARSE_VOXEL_COUNT, PROBE_VOXEL_COUNT, ImagePair

# Weak keys free a measurement with its pair or its transform. The values are numbers, never images.
_MEASUREMENTS: WeakKeyDictionary[ImagePair, WeakKeyDictionary[Transform, dict[Hashable, Any]]] = WeakKeyDictionary()
_EQUALLY_SHARP_PAIRS: WeakSet[ImagePair] = WeakSet()


def assume_equal_sharpness(pair: ImagePair) -> None:
    """Disable sharpness matching for a pair, under every transform.

    Args:
        pair: the images, neither of which is blurred from now on.
    """
    _EQUALLY_SHARP_PAIRS.add(pair)


class PairAnalysis:
    """The modality, relative sharpness and shared anatomy of a pair under one transform.

    Each is measured on first use, and cached for all instances with the same `pair` and `transform` objects.

    Args:
        pair: the images.
        transform: the fixed-to-moving transform under which they are compared.
    """

    def __init__(self, pair: ImagePair, transform: Transform) -> None:
        self.pair, self.transform = pair, transform
        self._cache = _MEASUREMENTS.setdefault(pair, WeakKeyDictionary()).setdefault(transform, {})

    def estimate_matching_sigmas(self) -> tuple[float, float]:
        """Estimate the Gaussian blur that equalizes the sharpness of the two images.

        Returns:
            The sigmas for the fixed and the moving image, in mm. At least one is 0.
        """
        if self.pair in _EQUALLY_SHARP_PAIRS:
            return 0.0, 0.0
        sigmas_mm, has_overlap = self._measure("sharpness", sharpness.estimate_matching_sigmas, self.pair)
        if has_overlap and not any(sigmas_mm):
            assume_equal_sharpness(self.pair)
        return sigmas_mm

    def is_monomodal(self, pyramids: Sequence[ImagePyramid] | None = None) -> bool:
        """Test whether `classify_contrast(pyramids)` finds the contrasts equal or similar."""
        return self.classify_contrast(pyramids) >= modality.Contrast.SIMILAR

    def classify_contrast(self, pyramids: Sequence[ImagePyramid] | None = None) -> modality.Contrast:
        """Classify the relation of the images' intensities.

        Args:
            pyramids: the result of `restrict_to_shared_anatomy`, to test instead of the pair's pyramids.

        Returns:
            The result of `modality.classify_contrast` on the level of `PROBE_VOXEL_COUNT` voxels.
        """
        spacing_mm, originals = self.pair.select_spacing(PROBE_VOXEL_COUNT), (self.pair.fixed, self.pair.moving)
        fixed, moving = (pyramid.get_level(spacing_mm) for pyramid in pyramids or originals)
        if pyramids in (None, originals):
            return self._measure("modality", modality.classify_contrast, fixed, moving)
        return modality.classify_contrast(fixed, moving, self.transform)

    def restrict_to_shared_anatomy(self) -> tuple[ImagePyramid, ImagePyramid]:
        """Remove the detail and the anatomy that only one image shows, which a solver would explain by motion.

        Returns:
            The fixed and the moving pyramid, blurred to equal sharpness and masked by `masking.mask_padding`.
        """
        sigmas_mm = self.estimate_matching_sigmas()
        slice_sigmas_mm = sharpness.compute_slice_sigmas(self.pair, self.transform)
        # Blurred pyramids are not cached: the values of a level depend on the levels that were requested before it.
        fixed = self.pair.fixed.apply_blur(np.maximum(sigmas_mm[0], slice_sigmas_mm[0]))
        moving = self.pair.moving.apply_blur(np.maximum(sigmas_mm[1], slice_sigmas_mm[1]))
        if fixed.padding_value is None and moving.padding_value is None:
            return fixed, moving
        spacing_mm = self.pair.select_spacing(COARSE_VOXEL_COUNT)
        levels = fixed.get_level(spacing_mm), moving.get_level(spacing_mm)
        padding_values = fixed.padding_value or 0, moving.padding_value or 0
        imbalance = self._measure(("masking", sigmas_mm), masking.compute_anatomy_imbalance, *levels, padding_values)
        return masking.mask_padding(fixed, moving, imbalance)

    def _measure[Value](self, key: Hashable, function: Callable[..., Value], *arguments: Any) -> Value:
        """Return `function(*arguments, transform)`, computed once per `key`."""
        if key not in self._cache:
            self._cache[key] = function(*arguments, self.transform)
        return self._cache[key]
