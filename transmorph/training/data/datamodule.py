"""The Lightning data module."""

import math
import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, DistributedSampler

from transmorph.io.errors import PathName
from transmorph.ops.kernels import is_triton_enabled
from transmorph.preprocessing.network_input import NetworkPreprocessor
from transmorph.runtime.device import is_gpu
from transmorph.runtime.threads import get_loader_worker_count
from transmorph.training.config import TrainConfig
from transmorph.training.data.dataset import PairDataset, PairSample, ValidationDataset
from transmorph.training.data.options import create_data_options
from transmorph.training.data.splits import DataSplits
from transmorph.training.data.training_data import ProgressTracker, TrainingData, read_common_ndim


class RegistrationDataModule(LightningDataModule):
    """Reads, pre-aligns, caches and augments image pairs, for any `Trainer`.

    A batch is a dict with `fixed` and `moving`, each (B, C, *S) in [0, 1], their augmented copies and their masks.
    An epoch has as many full batches as it takes to visit every training subject or listed pair once.

    Args:
        subjects: A subject list, a directory or a glob pattern, whose images are paired at random.
        augment: The options under `augment` of `transmorph train`, such as `{"degrees": 5}`.
        labels: Add `fixed_labels` and `moving_labels` to the training batches. Validation has them if they are listed.
        landmarks: Add `fixed_points` and `moving_points` to the training batches.
        seed: Seeds the pairing and the augmentation.
        **options: The options under `data` of `transmorph train`, such as `pairs`, `batch_size`, `patch` or `fold`.

    Attributes:
        start_index: The index of the first training sample. A checkpoint of the `Trainer` takes precedence.
    """

    def __init__(
        self,
        subjects: PathName | None = None,
        *,
        augment: Mapping[str, Any] | None = None,
        labels: bool = False,
        landmarks: bool = False,
        seed: int = 0,
        **options: Any,
    ) -> None:
        super().__init__()
        self.options = create_data_options(options | {"subjects": subjects and os.fspath(subjects)}, augment, seed)
        self.start_index = 0
        self._label_option = "labels" if labels else self.options.augment.label_option
        self._landmark_option = "landmarks" if landmarks else None
        self._track_progress: ProgressTracker = lambda items, title: items
        self._pretrained: NetworkPreprocessor | None = None
        self._world_size = 1

    @classmethod
    def from_config(
        cls,
        config: TrainConfig,
        splits: DataSplits,
        track_progress: ProgressTracker,
        pretrained: NetworkPreprocessor | None = None,
    ) -> "RegistrationDataModule":
        """Create the data module of a run of `transmorph train`.

        Args:
            config: The run's options.
            splits: Its files.
            track_progress: Wraps the slow loops.
            pretrained: The preprocessing of the model that is being fine-tuned.

        Returns:
            The data module. No image has been read.
        """
        module = cls(augment=vars(config.augment), seed=config.seed, **vars(config.data))
        module.splits, module._track_progress, module._pretrained = splits, track_progress, pretrained
        module._world_size = config.pairs_per_step // config.data.batch_size
        return module

    @cached_property
    def splits(self) -> DataSplits:
        """The training and validation files."""
        return DataSplits.read(self.options.data, self._label_option, self._landmark_option)

    @cached_property
    def data(self) -> TrainingData:
        """The loaded and aligned images. The first access reads them."""
        self.options.data.validate_ndim(read_common_ndim(self.splits.all_subjects))
        return TrainingData(self.splits, self.options.data, self._track_progress, self._pretrained)

    @property
    def preprocessing(self) -> NetworkPreprocessor:
        """The `spacing` in mm, the `orientation` and the `intensity_range` of the batches."""
        return self.data.preprocessing

    @cached_property
    def statistics(self) -> dict[str, Any]:
        """The summary of the training images that a model file stores, with the profile for detecting domain shift."""
        subjects = self._track_progress(self.splits.train_subjects, "Profiling")
        return self.data.statistics | {"profile": self.data.compute_profile(subjects, self.options.augment)}

    @property
    def steps_per_epoch(self) -> int:
        """The number of training batches that each rank receives in an epoch."""
        return math.ceil(len(self._dataset) / (self.options.data.batch_size * self._get_ranks()[1]))

    def setup(self, stage: str) -> None:
        """Read and align the images, unless that has been done.

        Args:
            stage: Ignored, since all stages use the same images.
        """
        _ = self._dataset

    def train_dataloader(self) -> DataLoader[PairSample]:
        """Return the augmented pairs of this rank. They are created on its GPU if all images fit there."""
        config = self.options.data
        if self.trainer and self.trainer.overfit_batches:  # type: ignore[attr-defined]
            return DataLoader(self._dataset, config.batch_size)  # Every epoch repeats the first samples.
        device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        # The transforms of other libraries may require CPU tensors.
        prefers_gpu = is_gpu(device) and not (config.workers or self.options.augment.transforms)
        is_data_on_gpu = prefers_gpu and is_triton_enabled(device) and self.data.move_cache_to(device)
        default_worker_count = 0 if is_data_on_gpu else get_loader_worker_count(device)
        worker_count = default_worker_count if config.workers is None else config.workers
        sampler = _StreamSampler(self._dataset, *self._get_ranks(), self.steps_per_epoch * config.batch_size)
        sampler.next_index = self.start_index
        return _ResumableLoader(
            self._dataset,
            config.batch_size,
            sampler=sampler,
            num_workers=worker_count,
            persistent_workers=worker_count > 0,
            pin_memory=is_gpu(device) and not is_data_on_gpu,
            generator=torch.Generator(),  # Otherwise every epoch would draw from the global generator.
        )

    def val_dataloader(self) -> DataLoader[PairSample] | list[DataLoader[PairSample]]:
        """Return the whole validation pairs of this rank, one per batch; an empty list if there are none."""
        dataset, (rank, world_size) = ValidationDataset(self.data), self._get_ranks()
        if not len(dataset):
            return []
        sampler = DistributedSampler[int](dataset, world_size, rank, shuffle=False) if world_size > 1 else None
        return DataLoader(dataset, sampler=sampler, generator=torch.Generator())

    @cached_property
    def _dataset(self) -> PairDataset:
        return PairDataset(self.data, self.options)

    def _get_ranks(self) -> tuple[int, int]:
        """Return the global rank and the world size."""
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, self._world_size)


class _StreamSampler(DistributedSampler[int]):
    """Interleaves the ranks over consecutive sample indices, which equals one process with a larger batch.

    Lightning replaces any sampler that is not a `DistributedSampler`.
    """

    def __init__(self, dataset: PairDataset, rank: int, world_size: int, sample_count: int) -> None:
        super().__init__(dataset, world_size, rank)
        self.num_samples, self.next_index = sample_count, 0

    def __iter__(self) -> Iterator[int]:
        start = self.next_index + self.rank
        return iter(range(start, start + self.num_samples * self.num_replicas, self.num_replicas))


class _ResumableLoader(DataLoader[PairSample]):
    """Starts each epoch after the last delivered batch, and has Lightning store that index in its checkpoints."""

    sampler: _StreamSampler

    def __iter__(self) -> Iterator[PairSample]:  # type: ignore[override]
        for batch in super().__iter__():
            self.sampler.next_index += len(batch["fixed"]) * self.sampler.num_replicas
            yield batch

    def state_dict(self) -> dict[str, int]:
        return {"sample_index": self.sampler.next_index}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.sampler.next_index = state["sample_index"]
