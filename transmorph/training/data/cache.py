"""A cache of tensors in shared memory, which loader workers map instead of copying."""

import ctypes
import io
import multiprocessing
import pickle
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT_BYTES = 64
_MIN_BLOCK_BYTES = 2**20
_BLOCK_GROWTH = 0.25  # Size of a new block, as a fraction of all earlier blocks together.

_Location = tuple[int, int, torch.dtype, torch.Size, tuple[int, ...]]
"""Block index, byte offset, dtype, shape and strides of a tensor."""


class _SharedTensorPickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, store_tensor: Callable[[Tensor], _Location]) -> None:
        super().__init__(stream)
        self._store_tensor = store_tensor

    def persistent_id(self, value: Any) -> _Location | None:
        return self._store_tensor(value) if isinstance(value, Tensor) else None


class _SharedTensorUnpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, view_tensor: Callable[[_Location], Tensor]) -> None:
        super().__init__(stream)
        self._view_tensor = view_tensor

    def persistent_load(self, location: _Location) -> Tensor:
        return self._view_tensor(location)


class SharedCache[Value]:
    """A mapping whose values keep their CPU tensors in a few blocks of shared memory.

    PyTorch sends each tensor to a spawned worker as a file descriptor, and a fork server passes at most 256. Here a
    worker receives one descriptor per block, and the blocks grow geometrically, so that 4 GB take under 40. They have
    no name in the file system, so a killed process leaves nothing behind.
    """

    def __init__(self) -> None:
        self._blocks: list[Any] = []
        self._offset = 0
        self._serialized: dict[Hashable, bytes] = {}
        self._values: dict[Hashable, Value] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_values": {}}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._serialized

    def __setitem__(self, key: Hashable, value: Value) -> None:
        stream = io.BytesIO()
        _SharedTensorPickler(stream, self._store_tensor).dump(value)
        self._serialized[key] = stream.getvalue()
        self._values.pop(key, None)

    def __getitem__(self, key: Hashable) -> Value:
        if key not in self._values:
            self._values[key] = _SharedTensorUnpickler(io.BytesIO(self._serialized[key]), self._view_tensor).load()
        return self._values[key]

    def _store_tensor(self, tensor: Tensor) -> _Location:
        if not self._blocks or self._offset + tensor.nbytes > len(self._blocks[-1]):
            byte_count = max(tensor.nbytes, _MIN_BLOCK_BYTES, int(_BLOCK_GROWTH * sum(map(len, self._blocks))))
            self._blocks.append(multiprocessing.RawArray(ctypes.c_uint8, byte_count))
            self._offset = 0
        strides = torch.empty_like(tensor, device="meta").stride()
        location = len(self._blocks) - 1, self._offset, tensor.dtype, tensor.shape, strides
        self._view_tensor(location).copy_(tensor)
        self._offset += tensor.nbytes + -tensor.nbytes % _ALIGNMENT_BYTES
        return location

    def _view_tensor(self, location: _Location) -> Tensor:
        block_index, offset, dtype, shape, strides = location
        values = torch.frombuffer(self._blocks[block_index], dtype=dtype, count=shape.numel(), offset=offset)
        return values.as_strided(shape, strides)
