"""Detection of a background of mid-range noise, as in MP2RAGE and other ratio images."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from transmorph.geometry.intensity import IntensityStatistics
from transmorph.ops.filter import compute_box_mean

_BLOCK_VOXELS = 4  # Edge length of the blocks in which the faces of the volume are measured.
_MIN_AXIS_VOXELS = 16
_MIN_LEVEL, _MAX_LEVEL = 0.3, 0.7  # The mean of the noise, as a fraction of the intensity range.
_MIN_NOISE_SIGMA = 0.02  # Fraction of the intensity range.
_MAX_WEAK_NOISE_SIGMA = 0.1  # Stronger noise spans the intensities of all tissues, so a voxel's value is no evidence.
_MAX_BLOCK_SPREAD = 0.7  # Spread of the blocks' means over the spread within a block: 0.25 for white noise.
_MAD_TO_SIGMA = 1.4826
_MAX_Z_SCORE = 3  # Of a voxel or of a neighborhood's mean, against the noise.
_MIN_ROUGHNESS, _MAX_ROUGHNESS = 0.5, 2.0  # Of a neighborhood, relative to the noise.
_MIN_CORE_FRACTION = 0.8  # Of a neighborhood, whose voxels match the noise.
_MIN_VOLUME_FRACTION = 0.05  # Of the noise, and of the subject's largest connected component.
_MIN_DARK_FRACTION = 0.01  # Of the subject. If no tissue is darker than the noise, the background is an ordinary one.


def detect_noise_background(volume: Tensor, statistics: IntensityStatistics) -> Tensor | None:
    """Segment the noise around a subject, if it is as bright as tissue.

    A ratio of two signals is random where both vanish. That noise hides the subject's outline and is rich in edges.

    Args:
        volume: one finite channel, (I, J, K).
        statistics: its intensity statistics.

    Returns:
        A boolean mask (I, J, K) of the noise, or None if the image has no such background.
    """
    if min(volume.shape) < _MIN_AXIS_VOXELS or statistics.padding_value is not None or statistics.has_ct_air:
        return None
    low, extent = statistics.low, statistics.high - statistics.low
    faces = _get_faces(volume, 0)
    blocks = torch.cat([functional.unfold(face[None], _BLOCK_VOXELS, stride=_BLOCK_VOXELS) for face in faces], 1)
    blocks = (blocks.cpu().numpy() - low) / extent
    level, spread = _compute_median_and_spread(blocks.mean(0))
    sigma = np.median(blocks.std(0))
    if not (_MIN_LEVEL < level < _MAX_LEVEL and sigma > _MIN_NOISE_SIGMA and spread < _MAX_BLOCK_SPREAD * sigma):
        return None

    from scipy import ndimage

    values = ((volume - low) / extent)[None, None]
    mean = compute_box_mean(values, (1, 1, 1))
    detail = values
    for radii in ((1, 0, 0), (0, 1, 0), (0, 0, 1)):  # Unlike noise, an edge rarely varies along all three axes.
        detail = detail - compute_box_mean(detail, radii)
    roughness = compute_box_mean(detail.abs(), (1, 1, 1))
    # The noise is measured one voxel inside the faces, where neighborhoods are complete.
    (level, spread), (noise_roughness, _) = (
        _compute_median_and_spread(torch.cat([face.flatten() for face in _get_faces(field[0, 0], 1)]).cpu().numpy())
        for field in (mean, roughness)
    )
    is_noise = (mean - level).abs() < _MAX_Z_SCORE * spread
    is_noise &= (roughness > _MIN_ROUGHNESS * noise_roughness) & (roughness < _MAX_ROUGHNESS * noise_roughness)
    # Tissue matches the noise by chance, but rarely in most of a larger neighborhood that is connected to a face.
    is_core = compute_box_mean(is_noise.float(), (1, 1, 1))[0, 0].cpu().numpy() > _MIN_CORE_FRACTION
    components = ndimage.label(np.pad(is_core, 1, constant_values=True))[0][1:-1, 1:-1, 1:-1]
    # Neighborhoods that touch the subject do not match, so the remaining layers are tested voxel by voxel.
    is_in_range = ((values - level).abs() < _MAX_Z_SCORE * float(sigma))[0, 0].cpu().numpy()
    background = components == 1
    for layer_mask in (is_in_range, is_in_range if sigma < _MAX_WEAK_NOISE_SIGMA else is_noise[0, 0].cpu().numpy()):
        background |= ndimage.maximum_filter(background, 3) & layer_mask
    components = ndimage.label(~background)[0]
    sizes = np.bincount(components.ravel())
    is_subject = sizes >= _MIN_VOLUME_FRACTION * components.size
    if not is_subject[0] or not is_subject[1:].any():
        return None
    is_subject[0] = False
    subject = torch.from_numpy(is_subject[components]).to(volume.device)
    is_dark = mean[0, 0][subject] < level - (_MAX_Z_SCORE + 1) * spread
    return ~subject if is_dark.float().mean() > _MIN_DARK_FRACTION else None


def _get_faces(volume: Tensor, depth: int) -> list[Tensor]:
    return [volume.select(axis, index) for axis in range(3) for index in (depth, -1 - depth)]


def _compute_median_and_spread(values: np.ndarray) -> tuple[float, float]:
    median = np.median(values)
    return float(median), float(_MAD_TO_SIGMA * np.median(np.abs(values - median)))
