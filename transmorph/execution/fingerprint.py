"""SHA-256 digests of files and objects that are equal in every process, to detect changed inputs and options."""

import hashlib
import inspect
import json
import sys
import uuid
import warnings
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import lru_cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from transmorph.errors import InputWarning
from transmorph.io.errors import wrap_read_errors
from transmorph.io.images import read_image
from transmorph.io.images.conversion import is_meta_tensor, is_simpleitk_image
from transmorph.io.sidecars import find_data_files

_JSON_SCALARS = (type(None), bool, int, float, str)
_CONSTANT_TYPES = (*_JSON_SCALARS, complex, bytes)
# The source code of these packages is not hashed, so that an upgrade does not invalidate results.
_LIBRARY_PACKAGES = {"transmorph", "torch", "numpy", *sys.stdlib_module_names}


def compute_digest(value: Any) -> str:
    """Hash an object by its content.

    A pickle is unsuitable, since its bytes vary with addresses, set order and caches. Checkpoints store the digests
    of nested lists of strings, so those must remain the SHA-256 of their JSON encoding.

    Args:
        value: Containers, tensors, arrays, dataclasses, networks, functions or any picklable object.

    Returns:
        The hexadecimal digest. It is independent of this package's module names and internal class names.
    """
    return hashlib.sha256(json.dumps(_to_json(value, ())).encode()).hexdigest()


def compute_file_digest(path: Path) -> str:
    """Hash the content of one file.

    Args:
        path: The file.

    Returns:
        The hexadecimal digest.
    """
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def compute_input_digest(path: Path, pattern: str = "*") -> str:
    """Hash an input by its content, so that it can be copied or moved.

    Args:
        path: A file, which is hashed with the data files that its header names, or a directory.
        pattern: Selects the files of a directory, recursively.

    Returns:
        The hexadecimal digest.
    """
    with wrap_read_errors(path, "a file"):
        paths = sorted(path.rglob(pattern)) if path.is_dir() else [path, *find_data_files(path)]
        stats = [(file.absolute(), file.stat()) for file in paths if file.is_file()]
        return compute_digest([_get_cached_digest(file, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats])


@lru_cache(maxsize=2**17)
def _get_cached_digest(path: Path, *timestamps: int) -> str:
    """An image is part of many pairs and jobs. The timestamps only invalidate the cache entry."""
    return compute_file_digest(path)


def _to_json(value: Any, ancestor_ids: tuple[int, ...]) -> Any:
    if isinstance(value, _JSON_SCALARS):
        return value
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if id(value) in ancestor_ids:
        return "cycle"
    components = [_to_json(component, (*ancestor_ids, id(value))) for component in _get_components(value)]
    return sorted(components, key=json.dumps) if isinstance(value, set | frozenset | Mapping) else components


def _get_components(value: Any) -> Any:
    """Return the values that determine an object's digest."""
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, Mapping):
        return value.items()
    if is_meta_tensor(value) or is_simpleitk_image(value):
        return [read_image(value)]
    if isinstance(value, torch.Tensor):
        data = value.detach().cpu().flatten().contiguous().view(torch.uint8)
        return str(value.dtype), tuple(value.shape), data.numpy().tobytes()
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape, value.tolist() if value.dtype == object else value.tobytes()
    if isinstance(value, type | FunctionType):
        return _get_definition(value) if _is_custom(value) else [_get_public_name(value)]
    if isinstance(value, ModuleType):
        return [value.__name__]
    if hasattr(value, "dataobj"):  # A nibabel image.
        return np.asarray(value.dataobj), value.affine
    if isinstance(value, torch.nn.Module):
        if hasattr(value, "arguments") and not any(_is_custom(type(module)) for module in value.modules()):
            return value.architecture, value.arguments, value.state_dict()  # What a model file stores.
    elif is_dataclass(value):
        # The private fields of a library's dataclass are caches.
        names = [field.name for field in fields(value) if _is_custom(type(value)) or not field.name.startswith("_")]
        return type(value), {name: getattr(value, name, None) for name in names}
    try:
        reduced = value.__reduce_ex__(4)
    except (TypeError, RuntimeError):  # A lock or an open file holds no option.
        return [type(value)]
    return reduced[:3] if isinstance(reduced, tuple) else [reduced]


def _is_custom(definition: type | FunctionType) -> bool:
    return (definition.__module__ or "").partition(".")[0] not in _LIBRARY_PACKAGES


def _get_public_name(definition: type | FunctionType) -> str | None:
    """Name a library's class or function. Our classes are identified by their fields, except for the losses."""
    is_internal = definition.__module__.startswith("transmorph.") and ".losses" not in definition.__module__
    return None if is_internal and isinstance(definition, type) else definition.__name__


def _get_definition(definition: type | FunctionType) -> tuple[Any, ...]:
    """Return the members of a custom class, or a custom function's source, defaults, closure and global constants."""
    if isinstance(definition, type):
        # `inspect.getsource` fails on a class from a notebook, but works on its methods. Special methods are often
        # generated, and the effect of `__init__` is in the attributes of the instance.
        members = {
            name: member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            for name, member in vars(definition).items()
            if name == "__call__" or not name.startswith("__")
        }
        hashed_types = (FunctionType, *_CONSTANT_TYPES)
        members = {name: member for name, member in members.items() if isinstance(member, hashed_types)}
        return definition.__qualname__, definition.__bases__, members
    variables = inspect.getclosurevars(definition)
    constants = {name: value for name, value in variables.globals.items() if isinstance(value, _CONSTANT_TYPES)}
    return _read_source(definition), definition.__defaults__, definition.__kwdefaults__, variables.nonlocals, constants


def _read_source(function: FunctionType) -> str:
    """Return a function's source code. Without it an edit is undetectable, so return a string that never repeats."""
    try:
        return inspect.getsource(function)
    except OSError:
        message = (
            f"The source code of {function.__qualname__} is unavailable, so every run recomputes all cases. "
            "Define it in a file or a notebook cell."
        )
        warnings.warn(message, InputWarning, stacklevel=2)
        return uuid.uuid4().hex
