"""User-defined networks: their construction from a class name, and the adapter to the `Network` interface."""

import ast
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from transmorph.errors import InputError
from transmorph.networks.base import Network, Prediction
from transmorph.networks.layers.padding import crop_to_shape, pad_to_multiple
from transmorph.runtime.memory import is_out_of_memory

MAX_SIZE_MULTIPLE = 1024  # In voxels.


def accepts_argument_count(function: Callable[..., Any], argument_count: int) -> bool:
    """Check a callable's signature against a number of positional arguments.

    Args:
        function: a function, or a module whose `forward` is inspected.
        argument_count: the number of positional arguments.

    Returns:
        False only if the signature rules out such a call.
    """
    target = function.forward if isinstance(function, nn.Module) else function
    try:
        inspect.signature(target).bind(*range(argument_count))
    except TypeError:
        return False
    except ValueError:  # Compiled code has no signature.
        pass
    return True


def create_custom_network(expression: str, ndim: int) -> nn.Module:
    """Import and construct the class that a user names. Never pass text from a model file.

    Args:
        expression: `module.Class`, optionally with literal arguments, as in `own.UNet(width=32)`.
        ndim: passed to the constructor if that has a parameter of this name.

    Returns:
        The module.
    """
    try:
        node = ast.parse(expression.strip(), mode="eval").body
        call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
        arguments = [ast.literal_eval(argument) for argument in call.args]
        options = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, TypeError) as error:
        raise InputError(
            f"network={expression!r} must be a class with literal arguments, as in 'my_module.MyNet(width=32)'."
        ) from error
    class_name = ast.unparse(call.func)
    try:
        factory = pkgutil.resolve_name(class_name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"network: {class_name} cannot be imported ({error}). Check the name, and put its directory on PYTHONPATH."
        ) from error
    try:
        signature = inspect.signature(factory)
        if "ndim" in signature.parameters and "ndim" not in signature.bind_partial(*arguments, **options).arguments:
            options["ndim"] = ndim
        network = factory(*arguments, **options)
    except (TypeError, ValueError) as error:
        raise InputError(f"network: {class_name} cannot be instantiated ({error}). Check its arguments.") from error
    if not isinstance(network, nn.Module):
        raise InputError(f"network: {class_name} is not a torch.nn.Module. Name such a class.")
    return network


def get_size_multiple(module: nn.Module, ndim: int) -> tuple[int, ...]:
    """Read and validate a module's optional attribute `size_multiple`.

    Args:
        module: a user-defined module.
        ndim: the number of spatial axes.

    Returns:
        For each axis, the number that must divide the input's length; 1 if the module declares none.
    """
    value: Any = getattr(module, "size_multiple", 1)
    multiples = tuple(value) if isinstance(value, list | tuple) else (value,) * ndim
    if len(multiples) != ndim or not all(type(item) is int and 0 < item <= MAX_SIZE_MULTIPLE for item in multiples):
        raise InputError(
            f"size_multiple={value!r:.80} must be an integer from 1 to {MAX_SIZE_MULTIPLE}, or {ndim} such integers."
        )
    return multiples


def wrap_network(module: nn.Module, ndim: int, in_channels: int = 2) -> Network:
    """Give a module the `Network` interface, for inputs of any shape.

    Args:
        module: a built-in or user-defined network.
        ndim: the number of spatial axes.
        in_channels: the channel count of both images together.

    Returns:
        `module` itself if it is a `Network` that needs no padding, otherwise its adapter.
    """
    if not isinstance(module, Network):
        return CustomNetworkAdapter(module, ndim, in_channels)
    return CustomNetworkAdapter(module, ndim, in_channels) if hasattr(module, "size_multiple") else module


def unwrap_network(network: nn.Module) -> nn.Module:
    """Invert `wrap_network`.

    Args:
        network: any network.

    Returns:
        The user's module if `network` is an adapter, otherwise `network`.
    """
    return network.module if isinstance(network, CustomNetworkAdapter) else network


class CustomNetworkAdapter(Network):
    """A `Network` that pads the images to a user-defined module's `size_multiple`, and validates and crops its output.

    Args:
        module: `module(fixed, moving)` returns a displacement (B, ndim, *S) in voxels, or a `Prediction`.
        ndim: the number of spatial axes.
        in_channels: the channel count of both images together.
    """

    def __init__(self, module: nn.Module, ndim: int, in_channels: int = 2) -> None:
        super().__init__()
        if not accepts_argument_count(module, 2):
            raise InputError(
                f"{type(module).__name__}.forward must take two images, as in forward(fixed, moving), and return the "
                "displacement. Wrap a network that takes them as one tensor."
            )
        self.module, self.ndim, self.in_channels = module, ndim, in_channels
        self.architecture, self.training = type(module).__name__, module.training
        self.multiples = get_size_multiple(module, ndim)
        if isinstance(module, Network):
            self.diffeomorphic, self.linear = module.diffeomorphic, module.linear

    def set_spacing(self, spacing: tuple[float, ...]) -> None:
        if isinstance(self.module, Network):
            self.module.set_spacing(spacing)

    def forward(self, fixed: Tensor, moving: Tensor, overlap: Tensor | None = None) -> Prediction:
        self.check_images(fixed, moving)
        inputs = [pad_to_multiple(image, self.multiples) for image in (fixed, moving)]
        if isinstance(self.module, Network) and overlap is not None:
            inputs.append(pad_to_multiple(overlap, self.multiples, "constant"))
        shape, padded_shape = fixed.shape[2:], inputs[0].shape[2:]
        output = self._call_module(inputs)
        prediction = output if isinstance(output, Prediction) else Prediction(output)
        displacement, expected = prediction.displacement, (len(fixed), self.ndim, *padded_shape)
        actual = tuple(displacement.shape) if isinstance(displacement, Tensor) else f"a {type(displacement).__name__}"
        if actual != expected:
            remedy = f" {self._describe_padding()}" if actual[:2] == expected[:2] else ""
            raise InputError(
                f"{self.architecture} must return a displacement of shape {expected}, not {actual}.{remedy}"
            )
        velocity = prediction.regularised
        return prediction._replace(
            displacement=crop_to_shape(displacement, shape).float(),
            earlier=tuple(_crop_proportionally(field, shape, padded_shape) for field in prediction.earlier),
            regularised=None if velocity is None else _crop_proportionally(velocity, shape, padded_shape),
        )

    def _call_module(self, inputs: list[Tensor]) -> Any:
        try:
            return self.module(*inputs)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            cause = str(error).partition("\n")[0].rstrip(".:")
            raise InputError(
                f"{self.architecture} failed on images of shape {tuple(inputs[0].shape)}: {cause}. "
                f"{self._describe_padding()}"
            ) from error

    def _describe_padding(self) -> str:
        return (
            f"If it needs sizes that are multiples of a number (now {list(self.multiples)}), set its attribute "
            "size_multiple, or train with +network.size_multiple=16."
        )


def _crop_proportionally(field: Tensor, shape: Sequence[int], padded_shape: Sequence[int]) -> Tensor:
    """Remove the padding from a field (B, ndim, *S) that may be on a coarser grid."""
    axes = zip(field.shape[2:], shape, padded_shape, strict=True)
    return crop_to_shape(field, [-(-field_length * length // padded) for field_length, length, padded in axes])
