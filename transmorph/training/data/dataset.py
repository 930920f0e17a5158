"""The training and validation datasets. Training sample k depends only on the seed and k."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from transmorph.geometry.grid import Grid, apply_affine, create_affine_matrix
from transmorph.geometry.random import create_random_affine, create_random_field
from transmorph.geometry.transform import Affine, DisplacementFieldTransform, Transform
from transmorph.training.data.augmentation import apply_skull_stripping, augment_intensity
from transmorph.training.data.options import DataOptions
from transmorph.training.data.training_data import AlignedPair, LoadedSubject, TrainingData
from transmorph.training.data.transforms import ExternalTransforms

PairSample = dict[str, Tensor]
"""`fixed`, `moving`, `fixed_weight`, `overlap` and `loss_mask`, each (1, *S). Optionally `fixed_labels` and
`moving_labels`, and `fixed_points` and `moving_points`: (N, ndim) in voxels, padded with rows of NaN.

In training, the network's inputs are `augmented_fixed` and `augmented_moving`.
"""


class PairDataset(Dataset[PairSample]):
    """Seeded, augmented pairs: one for every subject or listed pair, and direction.

    An index beyond the length selects a sample of a later epoch, which has another order and other augmentations.

    Args:
        data: The loaded and aligned images.
        config: The seed, and the data and augmentation options.
    """

    def __init__(self, data: TrainingData, config: DataOptions) -> None:
        self.data, self.config = data, config
        ndim, patch = data.preprocessing.ndim, config.data.patch
        self.patch_shape = np.array(data.median_shape)
        self.patch_shape[-ndim:] = np.minimum(self.patch_shape[-ndim:], patch or self.patch_shape[-ndim:])
        self.transforms = config.augment.transforms and ExternalTransforms(config.augment.transforms)
        self.direction_count = 2 if config.data.both_directions else 1
        self.max_point_count = max((len(pair.points[0]) for pair in data.train_pairs if pair.points), default=None)

    def __len__(self) -> int:
        return len(self.data) * self.direction_count

    def __iter__(self) -> Iterator[PairSample]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, sample_index: int) -> PairSample:
        seed, augment = self.config.seed, self.config.augment
        pair_number, is_reversed = divmod(sample_index, self.direction_count)
        epoch, epoch_offset = divmod(pair_number, len(self.data))
        index = int(np.random.default_rng((seed, 0, epoch)).permutation(len(self.data))[epoch_offset])
        rng = np.random.default_rng((seed, 1, pair_number))
        pair = self.data.get_pair(index, rng)
        if is_reversed:
            pair = pair.swap_roles()
        if augment.self_pair and rng.random() < augment.self_pair:
            pair = AlignedPair(pair.fixed, pair.fixed, Affine())
        fixed, moving = self.data.load_subject(pair.fixed), self.data.load_subject(pair.moving)

        grid = self._sample_patch_grid(fixed, rng)
        degrees, translation = rng.uniform(size=2) * (augment.degrees, augment.translation)
        jitter: Transform = create_random_affine(grid, rng, degrees, translation * grid.min_spacing, augment.scale)
        if augment.deform:
            amplitude_mm, smoothness_mm = grid.min_spacing * rng.uniform((0, 12), (augment.deform, 24))
            vectors = create_random_field(grid, rng, amplitude_mm, smoothness_mm).vectors
            jitter = DisplacementFieldTransform(vectors.to(fixed.pyramid.values.device)).then(jitter)
        to_moving = jitter.then(pair.linear_transform)
        # `DataSplits` has dropped the labels if training does not need them.
        sample = _resample_pair(fixed, moving, grid, to_moving, include_labels=True)
        if rng.random() < augment.strip:
            apply_skull_stripping(sample, rng)
        images = augment_intensity(sample, augment, rng)
        if self.transforms:
            images = self.transforms(images[0], rng), self.transforms(images[1], rng)
        sample["augmented_fixed"], sample["augmented_moving"] = images
        sample = {name: self.data.preprocessing.to_network_layout(volume)[0] for name, volume in sample.items()}
        if self.max_point_count is not None:
            sample |= _map_landmarks(pair, grid, to_moving, self.max_point_count)
        return sample

    def _sample_patch_grid(self, fixed: LoadedSubject, rng: np.random.Generator) -> Grid:
        """Sample a patch of the fixed image's grid, biased toward its center, with randomly flipped axes."""
        start = np.round((np.array(fixed.network_grid.shape) - self.patch_shape) * rng.beta(2, 2, 3))
        is_flipped = (rng.random(3) < self.config.augment.flip) & (self.patch_shape > 1)
        patch_to_image = create_affine_matrix(1 - 2 * is_flipped, start + is_flipped * (self.patch_shape - 1))
        return Grid(tuple(self.patch_shape), fixed.network_grid.affine @ patch_to_image)


class ValidationDataset(Dataset[PairSample]):
    """Whole, unaugmented pairs as at inference. A sample also has its `index` and its `spacing` in mm.

    Args:
        data: The loaded and aligned images.
    """

    def __init__(self, data: TrainingData) -> None:
        self.data = data
        self.has_labels = all(pair.fixed.labels and pair.moving.labels for pair in data.validation_pairs)

    def __len__(self) -> int:
        return len(self.data.validation_pairs)

    def __getitem__(self, index: int) -> PairSample:
        pair = self.data.validation_pairs[index]
        fixed, moving = self.data.load_subject(pair.fixed), self.data.load_subject(pair.moving)
        sample = _resample_pair(fixed, moving, fixed.network_grid, pair.linear_transform, self.has_labels)
        sample = {name: self.data.preprocessing.to_network_layout(volume)[0] for name, volume in sample.items()}
        if pair.points:
            sample |= _map_landmarks(pair, fixed.network_grid, pair.linear_transform, len(pair.points[0]))
        spacing = fixed.network_grid.spacing[fixed.network_grid.axes]
        return sample | {"index": torch.tensor(index), "spacing": torch.tensor(spacing)}


def _resample_pair(
    fixed: LoadedSubject, moving: LoadedSubject, grid: Grid, to_moving: Transform, include_labels: bool
) -> PairSample:
    sample: PairSample = {}
    weights = []
    for role, subject, positions in (
        ("fixed", fixed, grid.positions),
        ("moving", moving, to_moving.map_positions(grid.positions)),
    ):
        sample[role], weight = subject.pyramid.sample_at(positions)
        weights.append(weight)
        if include_labels and subject.labels:
            sample[f"{role}_labels"] = subject.labels.sample_at(positions, fill_value=0, nearest=True).long()
    sample["overlap"] = sample["loss_mask"] = weights[0] * weights[1]
    sample["fixed_weight"] = weights[0]
    return sample


def _map_landmarks(pair: AlignedPair, grid: Grid, to_moving: Transform, row_count: int) -> PairSample:
    """Map the landmarks to voxels of the resampled pair. Rows whose fixed point is outside `grid` are NaN."""
    landmarks = np.full((2, row_count, grid.ndim), np.nan, dtype=np.float32)
    if pair.points:
        world_points = pair.points[0], to_moving.inverse().map_points(pair.points[1])
        voxel_points = apply_affine(grid.world_to_voxel, np.stack(world_points))[..., grid.axes]
        shape = np.array(grid.shape)[grid.axes]
        is_inside = (np.abs(voxel_points[0] - (shape - 1) / 2) <= shape / 2).all(1)
        landmarks[:, np.flatnonzero(is_inside)] = voxel_points[:, is_inside]
    return {"fixed_points": torch.from_numpy(landmarks[0]), "moving_points": torch.from_numpy(landmarks[1])}
