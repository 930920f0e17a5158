import multiprocessing

import pytest
import torch
from torch.utils.data import DataLoader

from tests.helpers.cache_dataset import NegatingDataset
from tests.helpers.training import create_pair_dataset
from transmorph.training.data.cache import SharedCache

# Importing joblib registers further start methods, which DataLoader does not support.
START_METHODS = [name for name in multiprocessing.get_all_start_methods() if name in ("fork", "forkserver", "spawn")]


def test_cache_preserves_values_dtypes_and_strides():
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(9, (3, 5, 7), generator=generator, dtype=torch.uint8).permute(2, 0, 1)
    expected = [labels, torch.rand(600, 700, generator=generator), torch.rand(4, 6, generator=generator).double()]
    cache = SharedCache()
    cache["scan"] = ("name", expected)
    assert "scan" in cache and "other" not in cache and cache["scan"][0] == "name"
    torch.testing.assert_close(cache["scan"][1], expected, atol=0, rtol=0, check_stride=True)


@pytest.mark.parametrize("start_method", START_METHODS)
def test_worker_maps_5000_entries_without_copying(start_method):
    cache, indices = SharedCache(), [0, 2500, 4999]
    for index in range(5000):
        cache[index] = {"values": torch.full((2048,), index + 1.0), "labels": torch.zeros(7, dtype=torch.uint8)}
        assert cache[index]["values"][0] == index + 1
    loader = DataLoader(NegatingDataset(cache), sampler=indices, num_workers=1, multiprocessing_context=start_method)
    assert [total.item() for total in loader] == [-2048.0 * (index + 1) for index in indices]
    assert [cache[index]["values"][-1].item() for index in indices] == [-(index + 1.0) for index in indices]


def test_spawned_worker_receives_no_tensor_of_the_training_set(volumes):
    dataset = create_pair_dataset(volumes)
    dataset[0]
    tensors = [subject.pyramid.values for subject in map(dataset.data.load_subject, dataset.data.unpaired_subjects)]
    pointers = [tensor.data_ptr() for tensor in tensors]
    loader = DataLoader(dataset, None, sampler=[0], num_workers=1, multiprocessing_context="spawn")
    torch.testing.assert_close(next(iter(loader)), dataset[0], atol=0, rtol=0)
    # PyTorch moves each tensor that it sends to a worker into a shared-memory file of its own.
    assert [tensor.data_ptr() for tensor in tensors] == pointers
