"""Parsing of seed strokes: label maps, or colours on a uniform background, a transparent layer or the image itself."""

import numpy as np
from scipy import ndimage

from transmorph.errors import InputError
from transmorph.segmentation.sampling import sample_voxels
from transmorph.segmentation.strokes import BACKGROUND_SEED, OBJECT_SEED

Array = np.ndarray
# Of two stroke colours, the one listed first marks the object.
_NAMED_COLORS = {
    "green": (0, 220, 0),
    "white": (255, 255, 255),
    "yellow": (255, 255, 0),
    "red": (255, 0, 0),
    "magenta": (255, 0, 255),
    "cyan": (0, 255, 255),
    "blue": (0, 0, 255),
    "black": (0, 0, 0),
}
_MIN_DIFFERENCE = 40  # In 8-bit levels. JPEG compression errors are smaller.
_COLOR_TOLERANCE = 60  # The RGB distance within one stroke colour, in 8-bit levels.
_MAX_LABEL_COUNT = 16
_MIN_TRANSPARENT_FRACTION, _MAX_STROKE_FRACTION = 0.3, 0.6  # Of the pixels.
_FORMAT_HINT = "Mark the object with 1 or in green, and the background with 2 or in red."


def parse_label_seeds(labels: Array) -> tuple[Array, str] | None:
    """Parse a single-channel annotation.

    Args:
        labels: (I, J, K) values.

    Returns:
        The uint8 seed map (I, J, K) and a description of the encoding, or None if there are over 16 distinct values.
    """
    if np.isin(labels[labels != 0], (OBJECT_SEED, BACKGROUND_SEED)).all():
        return labels.astype(np.uint8), "1 marks the object and 2 the background"
    values, counts = np.unique(labels, return_counts=True)
    if len(values) > _MAX_LABEL_COUNT:
        return None
    stroke_values = np.delete(values, counts.argmax())
    if len(stroke_values) == 2 and values[-1] >= 255:
        low, high = stroke_values
        return _encode_seeds(labels == high, labels == low), f"{high:g} marks the object and {low:g} the background"
    raise InputError(f"the seed values {', '.join(f'{value:g}' for value in values)} are ambiguous. {_FORMAT_HINT}")


def parse_color_seeds(annotation: Array, alpha: Array | None, base_image: Array | None) -> tuple[Array, str]:
    """Parse an annotation with strokes in two colours.

    Args:
        annotation: (3, I, J, K) RGB in [0, 255].
        alpha: (I, J, K) its alpha channel, if any.
        base_image: (3, I, J, K) the image on which the strokes may have been drawn, in [0, 255].

    Returns:
        The uint8 seed map (I, J, K) and a description of the encoding.
    """
    stroke_mask = _detect_strokes(annotation, alpha, base_image)
    colors = _find_stroke_colors(annotation, stroke_mask)
    names = [_get_color_name(color) for color in colors]
    if len(colors) != 2:
        actual = f"strokes in {' and '.join(names)}" if colors else "no strokes"
        raise InputError(f"found {actual}, but expected exactly two distinct, opaque stroke colours. {_FORMAT_HINT}")
    order = sorted((0, 1), key=lambda index: list(_NAMED_COLORS).index(names[index]))
    seed_masks = np.zeros((2, *stroke_mask.shape), bool)
    distances = np.linalg.norm(annotation[:, stroke_mask].T[:, None] - np.array(colors), axis=2)
    for seed_mask, index in zip(seed_masks, order, strict=True):
        seed_mask[stroke_mask] = (distances[:, index] <= _COLOR_TOLERANCE) & (distances.argmin(1) == index)
    return _encode_seeds(*seed_masks), f"{names[order[0]]} marks the object and {names[order[1]]} the background"


def validate_seeds(seeds: Array) -> None:
    """Raise `InputError` unless the seed map `seeds` has both object and background seeds."""
    for value, class_name in ((OBJECT_SEED, "object"), (BACKGROUND_SEED, "background")):
        if not (seeds == value).any():
            raise InputError(f"no stroke marks the {class_name}, and a graph cut needs both classes. {_FORMAT_HINT}")


def _detect_strokes(annotation: Array, alpha: Array | None, base_image: Array | None) -> Array:
    """Return the stroke pixels: the opaque ones, or else the smallest non-empty mask of three detectors."""
    if alpha is not None and np.mean(alpha == 0) > _MIN_TRANSPARENT_FRACTION:
        return alpha > alpha.max() / 2
    median_color = np.median(sample_voxels(annotation, max_samples=10_000), axis=1)[:, None, None, None]
    references = [median_color] if base_image is None else [median_color, base_image]
    masks = [np.abs(annotation - reference).max(0) > _MIN_DIFFERENCE for reference in references]
    if base_image is not None and not masks[1].any():
        return masks[1]
    # A viewer applies a display window to a greyscale image, so there the strokes are also detected by saturation.
    if base_image is None or np.ptp(base_image, axis=0).max() == 0:
        masks.append(np.ptp(annotation, axis=0) > 2 * _MIN_DIFFERENCE)
    stroke_mask = min((mask for mask in masks if mask.any()), key=np.count_nonzero, default=masks[0])
    if stroke_mask.mean() > _MAX_STROKE_FRACTION:
        raise InputError(f"expected strokes on a uniform background or on a copy of the image. {_FORMAT_HINT}")
    return stroke_mask


def _find_stroke_colors(annotation: Array, stroke_mask: Array) -> list[Array]:
    """Return up to three RGB colours with distinct names, by descending frequency."""
    remaining_mask, colors = stroke_mask.copy(), list[Array]()
    while remaining_mask.sum() > max(0.004 * stroke_mask.sum(), 2) and len(colors) < 3:
        pixels = annotation[:, remaining_mask].T
        bins = (pixels.clip(0, 255) // 32).astype(int) @ (64, 8, 1)
        color = np.median(pixels[bins == np.bincount(bins).argmax()], axis=0)
        is_unsaturated = np.ptp(color) < _COLOR_TOLERANCE and 30 < color.mean() < 225  # As JPEG artifacts are.
        if not is_unsaturated and _get_color_name(color) not in map(_get_color_name, colors):
            colors.append(color)
        color_mask = np.zeros_like(remaining_mask)
        color_mask[remaining_mask] = np.linalg.norm(pixels - color, axis=1) <= _COLOR_TOLERANCE
        # Antialiasing and JPEG blend a stroke's edge with its surroundings; those pixels are not another colour.
        remaining_mask &= ~ndimage.maximum_filter(color_mask, size=7)
    return colors


def _get_color_name(color: Array) -> str:
    if np.ptp(color) < _MIN_DIFFERENCE:
        return "white" if color.mean() > 127 else "black"
    saturated = (color - color.min()) / np.ptp(color) * 255
    # Yellow, cyan and magenta get narrower ranges, so that a palette's sky blue is classified as blue.
    distances = {
        name: np.linalg.norm(saturated - rgb) * (2.5 if sum(rgb) > 255 else 1)
        for name, rgb in _NAMED_COLORS.items()
        if name not in ("white", "black")
    }
    return min(distances, key=lambda name: distances[name])


def _encode_seeds(object_mask: Array, background_mask: Array) -> Array:
    return (OBJECT_SEED * object_mask + BACKGROUND_SEED * background_mask).astype(np.uint8)
