"""The images of a training run: preprocessing, affine pre-alignment and caching."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid
from transmorph.geometry.image import Image
from transmorph.geometry.intensity import IntensityStatistics
from transmorph.geometry.resample import require_label_overlap
from transmorph.geometry.transform import Affine
from transmorph.io.images import read_grid, read_image, read_labels
from transmorph.io.points import read_point_pairs
from transmorph.preprocessing.channels import select_channels
from transmorph.preprocessing.network_input import NetworkPreprocessor
from transmorph.preprocessing.pyramid import ImagePyramid, resample_mask
from transmorph.registration.quality.domain_shift import compute_image_profile, compute_profile_ranges
from transmorph.registration.runner import run_stages
from transmorph.runtime.memory import get_available_memory
from transmorph.solvers.linear.stage import Linear
from transmorph.stage import ImagePair
from transmorph.training.config import AugmentConfig, DataConfig
from transmorph.training.data.cache import SharedCache
from transmorph.training.data.splits import DataSplits, PairFiles, SubjectFiles

_MAX_DEVICE_MEMORY_FRACTION = 0.1  # Of the free memory of a GPU. The network needs the rest.
_BYTES_PER_VOXEL = 16  # After its first sampling, a pyramid also holds a padded copy of its values and weights.
# The overlap with the data's intensity range that a pretrained model's range needs, as fractions of the two ranges.
_MIN_MODEL_RANGE_OVERLAP, _MIN_DATA_RANGE_OVERLAP = 0.5, 0.02

ProgressTracker = Callable[[Sequence[Any], str], Iterable[Any]]
"""Wraps a loop in a progress bar with a title."""


class LoadedSubject(NamedTuple):
    """A preprocessed subject.

    Attributes:
        pyramid: Its normalized image and mask.
        labels: Its label map.
        network_grid: A grid with the network's spacing and orientation that covers the image.
    """

    pyramid: ImagePyramid
    labels: Image | None
    network_grid: Grid


@dataclass(frozen=True)
class AlignedPair:
    """A pair with its affine pre-alignment.

    Attributes:
        fixed: The fixed subject.
        moving: The moving subject.
        linear_transform: Maps fixed-world points to the moving world.
        points: The fixed and the moving landmarks, each (N, 3) in world mm.
    """

    fixed: SubjectFiles
    moving: SubjectFiles
    linear_transform: Affine
    points: tuple[np.ndarray, np.ndarray] | None = None

    def swap_roles(self) -> "AlignedPair":
        """Return the pair with fixed and moving exchanged."""
        return AlignedPair(self.moving, self.fixed, self.linear_transform.inverse(), self.points and self.points[::-1])


class TrainingData:
    """Fits the preprocessing to the training images, validates every file, and pre-aligns the images.

    Unpaired subjects are aligned to one reference subject, so any two are aligned by composing their transforms.

    Args:
        splits: The files.
        config: The options under `data`.
        track_progress: Wraps the slow loops.
        pretrained: The preprocessing of the model that is being fine-tuned.
    """

    def __init__(
        self,
        splits: DataSplits,
        config: DataConfig,
        track_progress: ProgressTracker,
        pretrained: NetworkPreprocessor | None = None,
    ) -> None:
        self.config, self.unpaired_subjects = config, splits.unpaired_subjects
        self._cache = SharedCache[LoadedSubject]()
        self._device_cache: dict[SubjectFiles, LoadedSubject] = {}
        self._subjects = splits.all_subjects
        self._preloaded_images: dict[SubjectFiles, Image] = {}
        self._free_bytes = config.cache_gb * 2**30
        train_subjects = splits.train_subjects

        grids, intensities = self._read_statistics(track_progress(train_subjects, "Reading"))
        median_range = np.median([statistics[:2] for statistics in intensities], axis=0).tolist()
        orientation = config.orientation or (pretrained.orientation if pretrained else None)
        fitted = NetworkPreprocessor.fit(grids, intensities, orientation and orientation.upper())
        if pretrained and pretrained.stray_peak and not (fitted.intensity_range or config.intensity_range):
            # Such a model rescales images in any units to its intensity range.
            fitted = replace(fitted, intensity_range=pretrained.intensity_range, stray_peak=pretrained.stray_peak)
        elif pretrained and pretrained.intensity_range and _has_same_units(pretrained.intensity_range, median_range):
            fitted = replace(fitted, intensity_range=pretrained.intensity_range)
        spacing = config.spacing or (pretrained or fitted).spacing
        self.preprocessing = replace(
            fitted,
            spacing=tuple(spacing) * (fitted.ndim if len(spacing) == 1 else 1),
            intensity_range=config.intensity_range or fitted.intensity_range,  # type: ignore[arg-type]
        )
        # Alignment is the slowest step, so every file is loaded and validated before it.
        loaded_subjects = map(self.load_subject, track_progress(splits.all_subjects, "Checking"))
        shapes = np.array([subject.network_grid.shape for subject in loaded_subjects])[: len(train_subjects)]
        self.median_shape = tuple(np.median(shapes, axis=0).astype(int).tolist())
        # The weights remain specific to one input shape if the new images have that shape too.
        if pretrained and pretrained.frame == self.median_shape[-fitted.ndim :]:
            self.preprocessing = replace(self.preprocessing, frame=pretrained.frame)
        self.statistics: dict[str, Any] = {
            "scans": len({subject.image for subject in train_subjects}),
            "median_shape": list(self.median_shape[-fitted.ndim :]),
            "median_intensity_range": median_range,
        }

        points = {pair: _read_landmarks(pair) for pair in splits.train_pairs + splits.validation_pairs}

        reference = train_subjects[int(np.abs(shapes - self.median_shape).sum(1).argmin())]
        if reference not in self._cache:  # Even beyond `cache_gb`, since every alignment reads it.
            self._cache_subject(reference, self.load_subject(reference))
        self._from_reference = [
            self._align_pair(reference, subject).linear_transform
            for subject in track_progress(self.unpaired_subjects, "Aligning")
        ]

        def align_listed_pair(pair: PairFiles) -> AlignedPair:
            return replace(self._align_pair(pair.fixed, pair.moving), points=points[pair])

        self.train_pairs = list(map(align_listed_pair, track_progress(splits.train_pairs, "Aligning")))
        self.validation_pairs = list(map(align_listed_pair, track_progress(splits.validation_pairs, "Aligning")))

    def compute_profile(self, subjects: Iterable[SubjectFiles], augment: AugmentConfig) -> dict[str, list[float]]:
        """Summarize the training distribution, so that inference can detect a domain shift.

        Args:
            subjects: The training subjects.
            augment: The augmentation, whose skull stripping and synthetic contrasts widen the distribution.

        Returns:
            The range of every image feature, by name.
        """
        profiles = []
        for pyramid, labels, _ in map(self.load_subject, subjects):
            image = pyramid.to_image("image")
            profiles.append(compute_image_profile(ImagePyramid.from_image(image)))
            if augment.strip and labels and (foreground_mask := resample_mask(labels, pyramid.grid)[0]).any():
                stripped = replace(image, data=image.data * foreground_mask)
                profiles.append(compute_image_profile(ImagePyramid.from_image(stripped)))
        return compute_profile_ranges(profiles, include_contrast=not augment.synthetic)

    def __len__(self) -> int:
        """Return the pairs per epoch: the number of unpaired subjects or of listed pairs."""
        return len(self.unpaired_subjects or self.train_pairs)

    def get_pair(self, index: int, rng: np.random.Generator) -> AlignedPair:
        """Select a training pair.

        Args:
            index: The index of a listed pair, or of the fixed subject.
            rng: Draws the moving subject if the subjects are unpaired.

        Returns:
            The pair.
        """
        if self.train_pairs:
            return self.train_pairs[index]
        partner_index = (index + int(rng.integers(1, len(self)))) % len(self)
        linear = self._from_reference[partner_index].matrix @ np.linalg.inv(self._from_reference[index].matrix)
        return AlignedPair(self.unpaired_subjects[index], self.unpaired_subjects[partner_index], Affine(linear))

    def load_subject(self, subject: SubjectFiles) -> LoadedSubject:
        """Load and preprocess a subject. Subjects are cached until `cache_gb` is used up.

        Args:
            subject: Its files.

        Returns:
            Its pyramid, labels and network grid.
        """
        if subject in self._cache:
            return self._device_cache.get(subject) or self._cache[subject]
        image = self._preloaded_images.pop(subject, None) or _read_subject_image(subject, self.config.channels)
        pyramid = self.preprocessing.build_pyramid(image, read_image(subject.mask) if subject.mask else None)
        labels = read_labels(subject.labels) if subject.labels else None
        if labels:
            require_label_overlap(labels, image.grid, image.name)
        loaded = LoadedSubject(pyramid, labels, self.preprocessing.compute_network_grid(image.grid, image.name))
        byte_count = _BYTES_PER_VOXEL * pyramid.values.numel() + (labels.data.nbytes if labels else 0)
        if byte_count > self._free_bytes:
            return loaded
        self._free_bytes -= byte_count
        self._cache_subject(subject, loaded)
        return self._cache[subject]

    def move_cache_to(self, device: torch.device) -> bool:
        """Copy the subjects to a GPU if all are cached and fit, so that resampling and augmentation run there.

        Args:
            device: The GPU of this process.

        Returns:
            Whether they were copied. Samples must then be created in this process, not in loader workers.
        """
        cached_bytes = self.config.cache_gb * 2**30 - self._free_bytes
        is_complete = all(subject in self._cache for subject in self._subjects)
        if not is_complete or cached_bytes > _MAX_DEVICE_MEMORY_FRACTION * get_available_memory(device):
            return False
        for subject in self._subjects:
            pyramid, labels, network_grid = self._cache[subject]
            weight = None if pyramid.weight is None else pyramid.weight.to(device)
            pyramid = replace(pyramid, values=pyramid.values.to(device), weight=weight)
            self._device_cache[subject] = LoadedSubject(pyramid, labels and labels.to(device), network_grid)
        return True

    def _cache_subject(self, subject: SubjectFiles, loaded: LoadedSubject) -> None:
        # The first sampling builds the padded copy, which each loader worker would otherwise build for itself.
        loaded.pyramid.sample_at(loaded.pyramid.grid.get_subgrid(0, (1, 1, 1)).positions)
        self._cache[subject] = loaded

    def _read_statistics(self, subjects: Iterable[SubjectFiles]) -> tuple[list[Grid], list[IntensityStatistics]]:
        """Read the grids and intensity statistics. Images that fit into the cache are kept for `load_subject`."""
        grids, intensities, free_bytes = [], [], self._free_bytes
        for subject in subjects:
            image = _read_subject_image(subject, self.config.channels)
            grids.append(image.grid)
            intensities.extend(image.intensity_statistics)
            if (free_bytes := free_bytes - _BYTES_PER_VOXEL * image.data.numel()) >= 0:
                self._preloaded_images[subject] = image
        return grids, intensities

    def _align_pair(self, fixed: SubjectFiles, moving: SubjectFiles) -> AlignedPair:
        if not self.config.align and self.preprocessing.ndim == 3:  # 2-D images are still mapped into one plane.
            return AlignedPair(fixed, moving, Affine())
        pyramids = self.load_subject(fixed).pyramid, self.load_subject(moving).pyramid
        masks = [None if pyramid.weight is None else Image(pyramid.weight[0], pyramid.grid) for pyramid in pyramids]
        images = pyramids[0].to_image(str(fixed.image)), pyramids[1].to_image(str(moving.image))
        pair = ImagePair(*images, masks[0], masks[1])
        linear = run_stages(pair, [Linear()] if self.config.align else [])[0]
        assert isinstance(linear, Affine)
        return AlignedPair(fixed, moving, linear)


def read_common_ndim(subjects: Sequence[SubjectFiles]) -> int:
    """Read the dimensionality of the images from their headers, and require that all agree.

    Args:
        subjects: The subjects of all splits.

    Returns:
        2 or 3.
    """
    paths_by_ndim = {read_grid(subject.image).ndim: subject.image for subject in subjects}
    if set(paths_by_ndim) not in ({2}, {3}):
        description = ", but ".join(f"{path} is {ndim}-D" for ndim, path in paths_by_ndim.items())
        raise InputError(f"{description}. Train on images that are all 2-D or all 3-D.")
    return next(iter(paths_by_ndim))


def _has_same_units(model_range: Sequence[float], data_range: Sequence[float]) -> bool:
    """Return whether a model's intensity range is in the data's units; [0, 1] is not for raw MRI or CT."""
    overlap = min(model_range[1], data_range[1]) - max(model_range[0], data_range[0])
    model_width, data_width = model_range[1] - model_range[0], data_range[1] - data_range[0]
    return overlap > _MIN_MODEL_RANGE_OVERLAP * model_width and overlap > _MIN_DATA_RANGE_OVERLAP * data_width


def _read_landmarks(pair: PairFiles) -> tuple[np.ndarray, np.ndarray] | None:
    return pair.points and read_point_pairs(pair.points, [read_grid(subject.image) for subject in pair[:2]])


def _read_subject_image(subject: SubjectFiles, channel_count: int | None) -> Image:
    image = read_image(subject.image)
    if channel_count not in (None, 1, len(image.data)):
        raise InputError(
            f"{subject.image}: data.channels={channel_count}, but the image has {len(image.data)}. "
            "Store the channels of each subject in one 4-D file."
        )
    return select_channels(image, channel_count or 1)
