"""Export of a trained model to ONNX, for inference without PyTorch."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor, nn

from transmorph.errors import require_extra
from transmorph.io.atomic import write_file_atomically
from transmorph.networks.base import Network
from transmorph.networks.checkpoint.model import TrainedModel

OPSET = 20  # The first opset whose GridSample supports volumes.
_MAX_FOLDED_ELEMENTS = 4096  # Larger constants, such as voxel indices, are computed by the runtime.


def write_onnx(model: TrainedModel, path: Path, shape: Sequence[int], has_overlap_input: bool = False) -> None:
    """Export a model for one image pair of a fixed shape.

    No axis is dynamic, because the attention windows and the resizing matrices depend on the shape.

    Args:
        model: the model. Its network is moved to the CPU and set to evaluation mode.
        path: the ONNX file to write.
        shape: the spatial shape of the inputs.
        has_overlap_input: add a third input, `overlap`, which is 0 where either image has no data.
    """
    require_extra("onnx", "onnx", "onnxscript", "onnx_ir")
    from onnx_ir.passes.common import DeduplicateHashedInitializersPass
    from onnxscript import optimizer
    from onnxscript.rewriter import rewrite
    from onnxscript.rewriter.rules.common import remove_optional_bias_from_conv_rule

    network = model.network.cpu().eval()
    channels = {"fixed": network.in_channels // 2, "moving": network.in_channels // 2, "overlap": 1}
    input_names = list(channels)[: 2 + has_overlap_input]
    inputs = tuple(torch.empty(1, channels[name], *shape) for name in input_names)
    with torch.no_grad(), _suppress_exporter_diagnostics():
        program = torch.onnx.export(
            _TensorOutputAdapter(network).eval(),
            inputs,
            input_names=input_names,
            opset_version=OPSET,
            optimize=False,
            output_names=["displacement", "matrix"][: 1 + network.linear],
            verbose=False,
        )
        assert program is not None
        # The full optimizer takes many minutes on a pyramid network, and runtimes repeat its work. These two passes
        # are required: the exporter gives a bias-free 3-D convolution a zero bias whose shape every runtime rejects.
        optimizer.fold_constants(program.model, onnx_shape_inference=True, output_size_limit=_MAX_FOLDED_ELEMENTS)
        rewrite(program.model, [remove_optional_bias_from_conv_rule])
    DeduplicateHashedInitializersPass()(program.model)  # Every pass resizes by the same matrices.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They contain local file paths.
    program.model.doc_string = _describe_usage(model, has_overlap_input)
    program.model.metadata_props.update(model.metadata)
    with write_file_atomically(path) as staging_path:
        program.save(staging_path, external_data=False)


@contextmanager
def _suppress_exporter_diagnostics() -> Iterator[None]:
    """Suppress the exporter's warnings about its internals, and its slow recording of a stack trace per node."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), mock.patch("torch.fx.config.do_not_emit_stack_traces", True):
            yield
    finally:
        logging.disable(previous_level)


class _TensorOutputAdapter(nn.Module):
    """Converts a network's `Prediction` to the tuple of tensors that the exporter requires."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, fixed: Tensor, moving: Tensor, overlap: Tensor | None = None) -> tuple[Tensor, ...]:
        prediction = self.network(fixed, moving, overlap)
        return (prediction.displacement, prediction.matrix) if self.network.linear else (prediction.displacement,)


def _describe_usage(model: TrainedModel, has_overlap_input: bool) -> str:
    """Describe the preprocessing and the outputs, for the ONNX file's doc string."""
    preprocessing, linear = model.preprocessing, model.network.linear
    low, high = preprocessing.intensity_range or ("its background", "the 99.8th percentile of its other voxels")
    spacing_text = " x ".join(f"{spacing:g}" for spacing in preprocessing.spacing)
    steps = [
        "" if linear else "Align the moving image to the fixed one by an affine transform.",
        f"Resample both onto one grid of {spacing_text} mm whose axes run towards "
        f"{', '.join(preprocessing.orientation)} (right, anterior, superior; left, posterior, inferior).",
        "Outside an image, replicate its edge values.",
        f"Scale each image so that {low} becomes 0 and {high} becomes 1, and clip it to that range.",
        "overlap is 1 where both images have data, and 0 elsewhere." if has_overlap_input else "",
        "Fixed voxel x then matches moving voxel x + displacement(x), in voxels along the array's axes.",
        "matrix maps the same indices, in homogeneous coordinates." if linear else "",
    ]
    return " ".join(filter(None, steps))
