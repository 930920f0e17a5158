"""Restricted unpickling of the TransMorph authors' `.pkl` volumes and `.pth.tar` checkpoints.

No callable that a file names is executed: allowed globals map to stubs, and all others are rejected.
"""

import pickle
import re
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import is_zipfile

import numpy as np
import torch
from torch import Tensor

from transmorph.errors import InputError
from transmorph.io.errors import PathName, require_file, wrap_read_errors

CHECKPOINT_SUFFIXES = (".pth.tar", ".pth", ".pt")


class _DtypeStub:
    """Replaces `numpy.dtype`, whose unpickling lets a file reinterpret arbitrary bytes as pointers."""

    def __init__(self, code: str, *flags: bool) -> None:
        self.code, self.byte_order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]


class _ArrayStub:
    """Replaces `numpy.ndarray`."""

    def __init__(self, *placeholder: Any) -> None:
        self.state: tuple[Any, ...] = ()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state[-4:]

    def to_array(self) -> np.ndarray:
        shape, dtype_stub, is_fortran, data = self.state
        if not re.fullmatch(r"[biuf][1248]", dtype_stub.code):
            raise InputError(
                f"it contains an array of dtype {dtype_stub.code!r}. Only arrays of real numbers are read."
            )
        dtype = np.dtype(dtype_stub.code).newbyteorder(dtype_stub.byte_order)
        values = np.frombuffer(_encode_latin1(data) if isinstance(data, str) else data, dtype)
        return values.reshape(shape, order="F" if is_fortran else "C")


def _create_array_stub(
    data: bytes, dtype_stub: _DtypeStub, shape: tuple[int, ...], order: str, axes: Any = None
) -> _ArrayStub:
    if order not in ("C", "F"):
        raise InputError("it contains an array with permuted axes. Save numpy.ascontiguousarray of it.")
    array = _ArrayStub()
    array.state = shape, dtype_stub, order == "F", data
    return array


def _encode_latin1(text: str, encoding: str = "latin1") -> bytes:
    """Recover bytes, which pickle protocols 0 to 2 store as text."""
    return text.encode("latin1")


_NUMPY_STUBS: dict[str, Any] = {"numpy.dtype": _DtypeStub, "numpy.ndarray": _ArrayStub} | {
    f"numpy.{core}.{name}": stub
    for core in ("core", "_core")
    for name, stub in (
        ("multiarray._reconstruct", _ArrayStub),
        ("multiarray.scalar", _ArrayStub),
        ("numeric._frombuffer", _create_array_stub),
    )
}


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (stub := (_NUMPY_STUBS | {"_codecs.encode": _encode_latin1}).get(f"{module}.{name}")) is None:
            raise InputError(_format_rejection(f"{module}.{name}", "NumPy arrays"))
        return stub


_CHECKPOINT_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}


def _view_storage(storage: Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any) -> Tensor:
    return torch.as_strided(storage, shape, strides, offset)


class _TensorUnpickler(pickle.Unpickler):
    """Builds tensors as views of `storages`, whose values follow the pickle in the file."""

    def __init__(self, stream: BinaryIO, storages: dict[str, Tensor]) -> None:
        super().__init__(stream, encoding="latin1")
        self.storages = storages

    def find_class(self, module: str, name: str) -> Any:
        allowed = _NUMPY_STUBS | {f"torch.{prefix}Storage": dtype for prefix, dtype in _STORAGE_DTYPES.items()}
        allowed |= {"_codecs.encode": _encode_latin1, "collections.OrderedDict": OrderedDict}
        allowed["torch._utils._rebuild_tensor_v2"] = _view_storage
        allowed["torch._utils._rebuild_parameter"] = lambda tensor, *_: tensor
        if (full_name := f"{module}.{name}") not in allowed:
            raise InputError(_format_rejection(full_name, "tensors and numbers"))
        return allowed[full_name]

    def persistent_load(self, storage_id: Any) -> Tensor:
        if storage_id[0] != "storage":  # An nn.Module, saved with its source code.
            raise pickle.UnpicklingError
        _, dtype, key, _, element_count, _ = storage_id
        return self.storages.setdefault(key, torch.empty(element_count, dtype=dtype))


def _read_unzipped(file: Path) -> Any:
    """Read the format that PyTorch wrote before 1.6, which `torch.load` reads only by running the file's code.

    It is five pickles (magic number, version, platform, content, storage keys), then each storage as its element count
    in 8 bytes and its little-endian values.
    """
    storages: dict[str, Tensor] = {}
    with file.open("rb") as stream:
        if _TensorUnpickler(stream, storages).load() != _CHECKPOINT_MAGIC_NUMBER:
            raise pickle.UnpicklingError
        _, _, content, keys = [_TensorUnpickler(stream, storages).load() for _ in range(4)]
        if sorted(keys) != sorted(storages):
            raise pickle.UnpicklingError
        for storage in map(storages.__getitem__, keys):
            element_count = int.from_bytes(stream.read(8), "little")
            if (element_count, stream.readinto(storage.view(torch.uint8).numpy())) != (len(storage), storage.nbytes):
                raise EOFError
    return content


def read_arrays(path: PathName) -> list[np.ndarray]:
    """Read a pickled tuple or list of NumPy arrays.

    Args:
        path: the `.pkl` file.

    Returns:
        The arrays, in their stored order.
    """
    with wrap_read_errors(path, "a pickle of arrays"), require_file(path).open("rb") as stream:
        content = _ArrayUnpickler(stream, encoding="latin1").load()
        entries = content if isinstance(content, tuple | list) else [content]
        if not all(isinstance(entry, _ArrayStub) and entry.state for entry in entries):
            raise InputError("it contains something other than arrays. Save a tuple of them, such as (image, labels).")
        return [entry.to_array() for entry in entries]


def read_weights(path: PathName) -> dict[str, Tensor]:
    """Read the weights of a PyTorch checkpoint, ignoring its other entries.

    Args:
        path: a checkpoint with a `state_dict` entry, or a saved state dict.

    Returns:
        The CPU tensors by name, without the `module.` prefix of data-parallel training.
    """
    with wrap_read_errors(path, "a PyTorch checkpoint"):
        try:
            with torch.serialization.safe_globals([(stub, name) for name, stub in _NUMPY_STUBS.items()]):
                file = require_file(path)
                content = torch.load(file, "cpu", weights_only=True) if is_zipfile(file) else _read_unzipped(file)
        except pickle.UnpicklingError as error:
            if global_match := re.search(r"GLOBAL (\S+)", str(error)):
                raise InputError(_format_rejection(global_match[1], "tensors and numbers")) from error
            raise ValueError("it is not in the format of torch.save") from error
        weights = content.get("state_dict", content) if isinstance(content, dict) else None
        if not (isinstance(weights, dict) and weights and all(isinstance(value, Tensor) for value in weights.values())):
            raise InputError("it contains no weights under 'state_dict'. Give a checkpoint that training saved.")
        return {str(name).removeprefix("module."): tensor for name, tensor in weights.items()}


def is_checkpoint(path: Path) -> bool:
    """Test whether a path has the suffix of a PyTorch checkpoint.

    Args:
        path: the file, which is not opened.

    Returns:
        True for `.pth.tar`, `.pth` and `.pt`.
    """
    return path.name.lower().endswith(CHECKPOINT_SUFFIXES)


def _format_rejection(name: str, allowed_types: str) -> str:
    return f"loading it would run {name[:80]!r}, so it is rejected. Save it with only {allowed_types}."
