"""A simulated GPU. Unlike PyTorch's fake tensors it computes values, so data-dependent code runs on it too."""

import inspect

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# An index that no machine has, so that tables cached for this device never reach a real one.
DEVICE = torch.device("cuda", 99)
_CPU = torch.device("cpu")
_DEVICE_ATTRIBUTES = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
_CROSS_DEVICE_FUNCTIONS = {
    "copy_",
    "__set__",
    "_has_compatible_shallow_copy_type",
    "view_as",
    "expand_as",
    "result_type",
}
# They return a value to the host, have a data-dependent output shape, or check their result on the host.
_SYNCHRONIZING_FUNCTIONS = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__format__", "__contains__", "equal"),
    *("allclose", "nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"),
    *(f"linalg_{name}" for name in ("inv", "solve", "pinv", "cholesky", "eigh", "svd", "lstsq", "matrix_exp")),
}
_TENSOR_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}


def _is_on_gpu(tensor):
    return hasattr(tensor.untyped_storage(), "on_simulated_gpu")


def _collect_leaves(values, leaves):
    """Flatten nested sequences into `leaves`. PyTorch's pytree functions would dominate the test time."""
    for value in values:
        if isinstance(value, (list, tuple)):
            _collect_leaves(value, leaves)
        else:
            leaves.append(value)
    return leaves


def _mark_as_on_gpu(result):
    for tensor in _collect_leaves((result,), []):
        if isinstance(tensor, Tensor):
            tensor.untyped_storage().on_simulated_gpu = True
    return result


class SimulatedGPU(TorchFunctionMode):
    """Tensors moved to `DEVICE` stay in host memory, but report that device and follow CUDA's device checks.

    `synchronizations` lists the calls that would block on a GPU, except in PyTorch's built-in backward functions.
    """

    def __init__(self):
        super().__init__()
        self.synchronizations = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__
        if name == "__get__":
            if not _is_on_gpu(args[0]):
                return func(*args)
            return (
                _DEVICE_ATTRIBUTES[key]
                if (key := func.__self__.__name__) in _DEVICE_ATTRIBUTES
                else _mark_as_on_gpu(func(*args))
            )
        leaves = _collect_leaves(kwargs.values(), _collect_leaves(args, []))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        devices = [leaf for leaf in leaves if type(leaf) is torch.device]
        gpu_flags = list(map(_is_on_gpu, tensors))
        if name in ("_parse_to", "device") or not (any(gpu_flags) or DEVICE in devices):
            return func(*args, **kwargs)
        if name in ("numpy", "__array__"):
            raise TypeError("A tensor on the GPU cannot become a NumPy array.")

        if name == "cpu" or (name == "to" and any(leaf == "cpu" for leaf in leaves if isinstance(leaf, str))):
            is_gpu_target = False
        elif devices:
            is_gpu_target = DEVICE in devices
            args = [_CPU if type(value) is torch.device else value for value in args]
            kwargs = kwargs | {"device": _CPU} if "device" in kwargs else kwargs
        elif name in ("to", "type_as"):
            is_gpu_target = gpu_flags[-1]
        else:
            if not all(gpu_flags):
                self._reject_mixed_devices(name, args, tensors)
            if _is_synchronizing(name, args, gpu_flags) and not kwargs.get("non_blocking"):
                self._record_synchronization(name)
            result = func(*args, **kwargs)
            return result if name in _CROSS_DEVICE_FUNCTIONS else _mark_as_on_gpu(result)
        is_copy = gpu_flags[0] != is_gpu_target if name in ("to", "cpu", "type_as") else name in _TENSOR_CONSTRUCTORS
        if is_copy and not (kwargs.get("non_blocking") or args[-1] is True):
            self._record_synchronization(name)
        result = func(*args, **kwargs)
        # A transfer must copy, because the mark is on the storage and would also apply to the source.
        result = result.clone() if _is_on_gpu(result) != is_gpu_target else result
        return _mark_as_on_gpu(result) if is_gpu_target else result

    @staticmethod
    def _reject_mixed_devices(name, args, tensors):
        if name in ("__getitem__", "__setitem__") and _is_on_gpu(args[0]):
            tensors = [value for value in args[2:] if isinstance(value, Tensor)]  # Indices may be on the CPU.
        if name not in _CROSS_DEVICE_FUNCTIONS and any(tensor.ndim and not _is_on_gpu(tensor) for tensor in tensors):
            raise RuntimeError(f"{name} got tensors on both the GPU and the CPU.")

    def _record_synchronization(self, name):
        frame = inspect.currentframe().f_back.f_back
        while frame.f_globals["__name__"].startswith("torch."):
            frame = frame.f_back
        self.synchronizations.append(f"{name} in {frame.f_globals['__name__']}:{frame.f_lineno}")


def _is_synchronizing(name, args, gpu_flags):
    if name in ("__getitem__", "__setitem__"):
        indices = args[1] if isinstance(args[1], tuple) else [args[1]]
        is_fill = name == "__setitem__" and not isinstance(args[2], Tensor)
        return any(_is_synchronizing_index(index, is_fill) for index in indices)
    is_copy = name == "new_tensor" or (name == "copy_" and not all(gpu_flags))
    return name in _SYNCHRONIZING_FUNCTIONS or is_copy or (name == "where" and len(args) == 1)


def _is_synchronizing_index(index, is_fill):
    """A boolean mask is counted, a scalar index is read, and host indices are copied to the device."""
    if not isinstance(index, Tensor):
        return hasattr(index, "__len__")
    if not _is_on_gpu(index):
        return index.ndim > 0
    return not is_fill if index.dtype == torch.bool else index.ndim == 0
