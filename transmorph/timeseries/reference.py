"""Selection and averaging of the reference frames of a time series."""

from collections.abc import Sequence

import numpy as np
import torch

from transmorph.errors import InputError
from transmorph.geometry.image import Image
from transmorph.geometry.resample import resample
from transmorph.geometry.transform import Affine
from transmorph.ops.resize import resize_antialiased
from transmorph.timeseries.tracker import FramePose, FrameTracker, is_constant_image

_THUMBNAIL_VOXELS = {2: 64, 3: 16}  # The edge length, by number of dimensions.
# Fraction of the best frame's signal or SNR. Dummy scans are brighter than the steady state, but less than twice.
_MIN_SIGNAL_FRACTION = 0.5
_MAX_REFERENCE_FRAMES = 8


def select_reference_frames(frames: Sequence[Image]) -> list[int]:
    """Select up to eight representative frames of high signal.

    Args:
        frames: the time series.

    Returns:
        Frame indices: first the most typical in position and contrast, then the others by their correlation with it.
    """
    indices = np.array([index for index, frame in enumerate(frames) if not is_constant_image(frame)])
    if not len(indices):
        raise InputError(f"{frames[0].name}: every frame is blank (constant or not finite). Check the file.")
    thumbnails, noise = map(np.array, zip(*(_summarize_frame(frames[index]) for index in indices), strict=True))
    thumbnails -= thumbnails.mean(1, keepdims=True)
    contrast = np.linalg.norm(thumbnails, axis=1) + 1e-30
    thumbnails /= contrast[:, None]
    # A bolus or a spike is bright, but correlates poorly with the mean.
    signal = contrast * (thumbnails @ thumbnails.mean(0)) ** 2
    # SNR is tested first, because a low-count frame that is scaled to activity is as bright as the others.
    snr = signal / (noise + 1e-30)
    has_high_snr = snr >= _MIN_SIGNAL_FRACTION * snr.max()
    is_candidate = has_high_snr & (signal >= _MIN_SIGNAL_FRACTION * signal[has_high_snr].max())
    indices, thumbnails = indices[is_candidate], thumbnails[is_candidate]
    typical_index = np.argmax(thumbnails @ np.median(thumbnails, axis=0))
    correlations = thumbnails @ thumbnails[typical_index]
    correlations[typical_index] = np.inf
    return indices[np.argsort(-correlations, kind="stable")[:_MAX_REFERENCE_FRAMES]].tolist()


def _summarize_frame(frame: Image) -> tuple[np.ndarray, float]:
    """Return a flattened thumbnail, and the noise level as the RMS difference between adjacent voxels."""
    (volume, grid), (statistics,) = frame.to_packed(), frame.intensity_statistics
    values = volume.float().nan_to_num(statistics.background).clamp_(statistics.low, statistics.high)
    thumbnail = resize_antialiased(values, grid.coarsened(grid.edge_length_mm / _THUMBNAIL_VOXELS[grid.ndim]).shape)
    return thumbnail.flatten().cpu().double().numpy(), values[:, :, ::3].diff().std().item()


def compute_aligned_mean(
    frames: Sequence[Image], mask: Image | None, transform_type: str, device: torch.device
) -> Image:
    """Align frames to the first one, and average them.

    Args:
        frames: the frames to average. Those that cannot be aligned are omitted.
        mask: the region of the first frame that drives the alignment, or None.
        transform_type: `translation`, `rigid`, `similarity` or `affine`.
        device: the device to compute on.

    Returns:
        The mean, on the first frame's grid.
    """
    grid, tracker = frames[0].grid, FrameTracker(frames[0], mask, transform_type, device)
    total = resample(frames[0], grid).data
    counts, field_of_view = torch.ones_like(total), Image(torch.ones_like(total), grid)
    for frame in frames[1:]:
        pose = tracker.estimate_pose(frame, FramePose(np.eye(4)))
        if pose.is_measured:
            # The fill value outside a frame's field of view must not darken the mean.
            coverage = resample(field_of_view, grid, Affine(pose.matrix), labels=True).data
            total += coverage * resample(frame, grid, Affine(pose.matrix)).data
            counts += coverage
    return Image(total / counts, grid, frames[0].name)
