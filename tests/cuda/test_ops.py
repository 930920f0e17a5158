"""Each op and loss matches its CPU result on a GPU, including gradients and under autocast."""

import importlib
import inspect
import pkgutil

import pytest
import torch

from tests.cuda.cases import LOSSES, OPS, WITH_GRADIENT, create_inputs
from tests.cuda.compare import assert_matches_cpu
from tests.helpers.phantoms import create_random_tensor
from transmorph import losses, ops

SHAPE = (11, 14, 9)
# The kernels and their dispatch, and the ops that `test_kernels.py` compares with their reference implementations.
EXCLUDED_MODULES = {"cpu", "cuda", "kernels", "linear_step", "overlap", "verification"}
NON_TENSOR_OPS = {"conv.estimate_peak_elements"}


def iter_public_members(package):
    """Yield the public functions and classes of the modules in `package`, keyed by `module.name`."""
    for module_info in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if ".cuda." in module_info.name:  # It requires Triton.
            continue
        module = importlib.import_module(module_info.name)
        for name, member in vars(module).items():
            if name[0] != "_" and getattr(member, "__module__", None) == module.__name__:
                yield f"{module_info.name}.{name}".removeprefix(f"{package.__name__}."), member


def takes_tensors(member):
    functions = [member, *vars(member).values()] if inspect.isclass(member) else [member]
    return any("Tensor" in str(getattr(function, "__annotations__", "")) for function in functions)


def test_cases_cover_every_op():
    op_names = {
        name
        for name, member in iter_public_members(ops)
        if name.split(".")[0] not in EXCLUDED_MODULES and takes_tensors(member)
    }
    op_names.add("gaussian_mixture.has_larger_variance")  # The one kernel in `fusion`.
    assert op_names - NON_TENSOR_OPS == {name.partition(":")[0] for name in OPS}


def test_cases_cover_every_loss():
    loss_classes = [
        member
        for _, member in iter_public_members(losses)
        if inspect.isclass(member) and issubclass(member, torch.nn.Module)
    ]
    covered_classes = {base for loss, _ in LOSSES.values() for base in type(loss).__mro__}
    assert len(loss_classes) > 30
    assert set(loss_classes) <= covered_classes


def evaluate_case(function, device, gradients=True, autocast=True):
    tensors = [tensor.requires_grad_(gradients) for tensor in create_inputs(SHAPE, device)]
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast and device.type != "cpu"):
        out = function(*tensors)
    if not gradients:
        return [out]
    grad_output = create_random_tensor(*out.shape, seed=9).to(out)
    return [out.detach(), *torch.autograd.grad(out, tensors, grad_output, materialize_grads=True)]


@pytest.mark.parametrize("name", OPS)
def test_op_matches_cpu(gpu, name):
    # Only the convolution may round under autocast. These histograms serve only the solvers, which use no autocast.
    autocast = not name.startswith(
        (
            "conv.apply_convolution",
            "histogram.compute_partial_volume_histogram",
            "histogram.compute_continuous_histogram",
            "histogram.compute_histogram_vjp",
        )
    )
    if name == "gaussian_mixture.has_larger_variance":  # Rounding breaks near-ties between the two fits.
        return assert_matches_cpu(
            gpu, lambda device: [evaluate_case(OPS[name], device, False)[0].float().mean((0, 1))], 0.1
        )
    assert_matches_cpu(gpu, lambda device: evaluate_case(OPS[name], device, name in WITH_GRADIENT, autocast))


@pytest.mark.parametrize("name", LOSSES)
def test_loss_matches_cpu(gpu, name):
    module, case = LOSSES[name]

    def compute_loss(fixed, moving, displacement):
        return torch.stack([case(fixed, moving, displacement, mask) for mask in (None, fixed[:, :1] > 0.2)])

    # Rounding can swap two equidistant neighbours.
    tolerance = 0.05 if isinstance(module, losses.NeighbourGraph) else 1e-3
    assert_matches_cpu(gpu, lambda device: evaluate_case(compute_loss, device), tolerance)
