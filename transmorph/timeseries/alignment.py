"""Registration of every frame of a time series to a reference."""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from transmorph.errors import InputError, InputWarning
from transmorph.geometry.grid import Grid
from transmorph.geometry.image import Image
from transmorph.geometry.transform import Affine, Transform
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.registration.runner import ProgressCallback, run_stages
from transmorph.solvers.linear.stage import Linear
from transmorph.stage import ImagePair, Stage
from transmorph.timeseries.reference import compute_aligned_mean, select_reference_frames
from transmorph.timeseries.tracker import FramePose, FrameTracker, is_constant_image


class TimeSeriesAligner:
    """Estimates every frame's linear transform on construction, and runs any further stages lazily.

    Frames are always tracked against the mean of the most representative frames. An explicit `reference` is registered
    to that mean once, so that its noise or its contrast does not affect the motion between frames.

    Args:
        frames: the time series.
        stages: the stages to run on each frame. A leading `Linear` sets the transform type of the tracking.
        reference: a frame index, an image, or None to select one automatically.
        mask: the region of the reference that drives the registration, or None.
        device: the device to compute on.
        progress: the progress callback.

    Attributes:
        reference: the reference image.
        reference_indices: the frames that the reference is made of; empty for an external image.
        is_linear: whether all stages are linear.
        is_measured: (T,), False for a frame with too little signal. It gets a neighbor's matrix and no deformation.
    """

    def __init__(
        self,
        frames: Sequence[Image],
        stages: Sequence[Stage],
        reference: int | Image | None,
        mask: Image | None,
        device: torch.device,
        progress: ProgressCallback,
    ) -> None:
        self._frames, self._mask, self._device, self._progress = frames, mask, device, progress
        self._has_linear_stage = isinstance(stages[0], Linear)
        transform_type = stages[0].name if self._has_linear_stage else "rigid"
        self._stages = stages[1:] if self._has_linear_stage and stages[0] == Linear(transform_type) else stages
        self.is_linear = all(isinstance(stage, Linear) for stage in stages)
        indices = select_reference_frames(frames)
        if reference is None and not self.is_linear:
            reference = indices[0]  # A mean would blur the deforming anatomy.
        self.reference_indices = indices if reference is None else [reference] if isinstance(reference, int) else []
        self._reference_index = reference if isinstance(reference, int) else None
        if isinstance(reference, int) and is_constant_image(frames[reference]):
            raise InputError(f"{frames[0].name}: frame {reference} is blank. Select another reference, or omit it.")

        # The mask is in the reference's world, which for an external image is not yet aligned to the frames.
        mean_mask = None if isinstance(reference, Image) else mask
        mean = compute_aligned_mean([frames[index] for index in indices], mean_mask, transform_type, device)
        self.reference = mean if reference is None else frames[reference] if isinstance(reference, int) else reference
        reference_to_mean = np.eye(4)
        if isinstance(reference, Image):
            reference_to_mean = self._register_reference(mean, transform_type)
            mean_mask = mask and Image(
                mask.data, Grid(mask.grid.shape, reference_to_mean @ mask.grid.affine), mask.name
            )
        poses = self._track_frames(FrameTracker(mean, mean_mask, transform_type, device), indices[0])
        is_usable = [pose.is_measured or (pose.matches_reference and not self.is_linear) for pose in poses]
        self.is_measured = np.array(is_usable)
        if not self.is_measured.any():
            raise InputError(f"{frames[0].name}: no frame has enough signal to align. Check the file, and any mask.")
        if self._reference_index is not None:
            reference_to_mean = np.linalg.inv(poses[self._reference_index].matrix)
        self._matrices = [pose.matrix @ reference_to_mean for pose in poses]

    def _register_reference(self, mean: Image, transform_type: str) -> np.ndarray:
        """Return the matrix from the world of an external reference to that of the mean frame."""
        pose = FrameTracker(self.reference, self._mask, transform_type, self._device).estimate_pose(mean)
        if not pose.is_measured and self._has_linear_stage:
            message = f"{self.reference.name} does not match {mean.name}, so they are aligned only by their headers."
            warnings.warn(f"{message} Check the reference.", InputWarning, stacklevel=2)
        return pose.matrix

    def _track_frames(self, tracker: FrameTracker, first_index: int) -> list[FramePose]:
        """Track forward and backward from `first_index`, initializing each frame with the last measured pose."""
        frame_count = len(self._frames)
        poses = {first_index: tracker.estimate_pose(self._frames[first_index], FramePose(np.eye(4)))}
        for indices in (range(first_index + 1, frame_count), range(first_index - 1, -1, -1)):
            neighbor_pose = poses[first_index]
            for index in indices:
                poses[index] = tracker.estimate_pose(self._frames[index], neighbor_pose)
                neighbor_pose = poses[index] if poses[index].is_measured else neighbor_pose
                self._progress("tracking", len(poses) / frame_count)
        return [poses[index] for index in range(frame_count)]

    def generate_transforms(self) -> Iterator[Transform]:
        """Yield the transform from the reference's world to each frame's, in frame order."""
        reference_pyramid = ImagePyramid.from_image(self.reference, self._mask, self._device)
        for index, (frame, matrix) in enumerate(zip(self._frames, self._matrices, strict=True)):
            initial_transform = Affine(matrix) if self._has_linear_stage else None
            if index == self._reference_index:
                yield Affine()
            elif not self._stages or not self.is_measured[index]:
                yield initial_transform or Affine()
            else:
                pair = ImagePair(self.reference, frame, self._mask, None, self._device, initial_transform)
                pair.fixed = reference_pyramid  # Reuses its cached levels.
                yield run_stages(pair, self._stages)[0]
                self._progress(self._stages[-1].name, (index + 1) / len(self._frames))
