"""A dataset for loader workers, which import its module. That of its tests would import Lightning."""

from torch.utils.data import Dataset


class NegatingDataset(Dataset):
    """Negates cached tensors in place, which the parent sees only if the worker has no copy."""

    def __init__(self, cache):
        self.cache = cache

    def __getitem__(self, index):
        return self.cache[index]["values"].neg_().sum()
