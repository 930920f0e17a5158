"""Import of weights from the reference implementation, the TransMorph authors' code.

The architecture is inferred from the keys and shapes of the state dict, which is then converted to this package's.
"""

import math
import re
from collections.abc import Mapping
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from transmorph.errors import InputError
from transmorph.networks.base import Network
from transmorph.networks.options import PAPER_WINDOW_SIZES
from transmorph.networks.registry import create_network
from transmorph.networks.transmorph.backbone import Backbone

StateDict = Mapping[str, Tensor]

# Applied in order to a `Backbone` key, these substitutions yield the reference implementation's key.
KEY_SUBSTITUTIONS = (
    (r"^encoder\.embed\.", "transformer.patch_embed.proj."),
    (r"^encoder\.embed_norm", "transformer.patch_embed.norm"),
    (r"^encoder\.positions", "transformer.absolute_pos_embed"),
    (r"^encoder\.stages\.(\d+)\.output_norm", r"transformer.norm\1"),
    (r"^encoder\.stages", "transformer.layers"),
    (r"merge\.0", "downsample.norm"),
    (r"merge\.1", "downsample.reduction"),
    (r"attention_norm", "norm1"),
    (r"mlp_norm", "norm2"),
    (r"attention\.relative_bias", "attn.relative_position_bias_table"),
    (r"attention\.project", "attn.proj"),
    (r"attention\.qkv", "attn.qkv"),
    (r"expand", "mlp.fc1"),
    (r"contract", "mlp.fc2"),
    (r"^decoder\.blocks\.(\d+)\.join", r"up\1.conv1.0"),
    (r"^decoder\.blocks\.(\d+)\.refine", r"up\1.conv2.0"),
    (r"^head", "reg_head.0"),
)
# Buffers that are recomputed here, and weights that the reference implementation stores even when they are disabled.
IGNORED_KEY_PATTERN = re.compile(
    r"relative_position_(index|bias_table)$|\.grid$|^c[12]\.0\.weight$|^transformer\.norm\d"
)
# The order of the neighbours' offsets in the reference implementation's patch merging. `space_to_depth` is row-major.
PATCH_MERGE_ORDER = {2: ("00", "10", "01", "11"), 3: ("000", "100", "010", "001", "110", "011", "101", "111")}
# By a key that identifies the family: the equivalent architecture, and the defects that the weights depend on.
_UNSUPPORTED_FAMILIES = {
    "flow_mean.weight": (
        "diff",
        "its integration omits the scaling by 2^-7, its field is not doubled when upsampled, and the published "
        "weights probably require permuted attention windows",
    ),
    "reg_heads.0.0.weight": ("tvf", "it samples off-centre within its loop, and adds steps instead of composing them"),
    "aff_mlp.0.weight": ("affine", "its 15 parameters rotate in normalized coordinates, and fit only one image size"),
}
_EMBEDDING_KEY = "transformer.patch_embed.proj.weight"
_FIRST_BLOCK_KEY = "transformer.layers.{}.blocks.0.{}"


class ImportedNetwork(NamedTuple):
    """A network with imported weights.

    Attributes:
        network: the network, in evaluation mode.
        family: `plain`, `bayes`, `oasis` or `bspline`.
        image_shape: the shape of the training images, if a buffer of the state dict records it.
    """

    network: Network
    family: str
    image_shape: tuple[int, ...] | None


def import_reference_network(weights: StateDict, /, **options: Any) -> ImportedNetwork:
    """Build the network that a state dict of the reference implementation describes, and load its weights.

    Args:
        weights: the state dict.
        options: options of `create_network` that cannot be inferred from the weights, such as `position_embedding`.

    Returns:
        The network, its family and the shape of its training images.
    """
    if "name" in options:
        raise InputError("the weights determine the architecture. Omit the setting name.")
    for key, (name, cause) in _UNSUPPORTED_FAMILIES.items():
        if key in weights:
            raise InputError(
                f"this is the authors' {name} network, whose weights depend on defects of their code: {cause}. "
                f"Train a new model instead, with network={name}."
            )
    is_bayes, is_bspline = f"net.{_EMBEDDING_KEY}" in weights, "out_layer.weight" in weights
    if is_bayes:  # The inner network's heads are never run.
        unused_prefixes = ("net.reg_head.", "net.sigma_head.")
        weights = {key.removeprefix("net."): weights[key] for key in weights if not key.startswith(unused_prefixes)}
    shape = next((tuple(tensor.shape[2:]) for key, tensor in weights.items() if key.endswith(".grid")), None)
    try:
        inferred = _infer_backbone_options(weights)
        if "window" not in options:
            inferred["window"] = _infer_window_size(weights, inferred["ndim"], shape)
    except (KeyError, IndexError, ValueError, ZeroDivisionError) as error:
        if isinstance(error, InputError):
            raise
        cause = f"they lack {error.args[0]}" if isinstance(error, KeyError) else "their shapes are not as expected"
        raise InputError(
            f"these are not the weights of the authors' TransMorph ({cause}). Pass a standard, Bayes, OASIS or "
            "B-spline checkpoint; those of their baseline methods are not supported."
        ) from error

    control = {}
    if is_bspline:
        matches = {key: re.fullmatch(r"resize_conv\.(\d+)\.0\.(\w+)", key) for key in weights}
        control = {f"control.{match[1]}.{match[2]}": weights[key] for key, match in sorted(matches.items()) if match}
        weights = {key.replace("out_layer.", "reg_head.0."): weights[key] for key in weights if not matches[key]}
        control_channels = [len(tensor) for key, tensor in control.items() if key.endswith("weight")]
        inferred |= {"control_channels": control_channels, "legacy_sampler": True}
    name = "bayes" if is_bayes else "bspline" if is_bspline else "transmorph"
    with torch.device("meta"):  # Initializing 100 million weights would take longer than the import.
        network = create_network(name, **inferred | options)
    backbone = network.get_submodule("backbone")
    assert isinstance(backbone, Backbone)
    state_dict = control | {f"backbone.{key}": tensor for key, tensor in _convert_weights(weights, backbone).items()}
    expected_shapes = {key: tensor.shape for key, tensor in network.state_dict().items()}
    if {key: tensor.shape for key, tensor in state_dict.items()} != expected_shapes:
        raise InputError(
            "the shapes of the resize_conv and out_layer weights are inconsistent: the architectures differ."
        )
    network.load_state_dict({key: tensor.float() for key, tensor in state_dict.items()}, assign=True)
    family = name if is_bayes or is_bspline else "oasis" if inferred["half_resolution"] else "plain"
    return ImportedNetwork(network.eval(), family, shape)


def _to_reference_key(key: str, backbone: Backbone) -> str:
    if skip := re.match(r"decoder\.blocks\.(\d+)\.skip\.(\w+)", key):
        return f"c{2 - backbone.decoder.levels[int(skip[1])]}.0.{skip[2]}"
    # The reference implementation assigns patch merging to the preceding stage.
    key = re.sub(r"\d+(?=\.merge)", lambda stage: str(int(stage[0]) - 1), key)
    for pattern, replacement in KEY_SUBSTITUTIONS:
        key = re.sub(pattern, replacement, key)
    return key


def _convert_weights(weights: StateDict, backbone: Backbone) -> dict[str, Tensor]:
    """Convert a reference state dict of the same architecture to a state dict for `backbone`."""
    options, expected = backbone.options, backbone.state_dict()
    keys = {_to_reference_key(key, backbone): key for key in expected}
    suffix = "such tensors): the architectures differ."
    if missing := [key for key in keys if key not in weights]:
        raise InputError(f"the authors' weights lack {missing[0]} ({len(missing)} {suffix}")
    if unexpected := [key for key in weights if key not in keys and not IGNORED_KEY_PATTERN.search(key)]:
        raise InputError(f"these network options have no parameter for {unexpected[0]} ({len(unexpected)} {suffix}")

    converted = {}
    for reference_key, key in keys.items():
        weight, shape = weights[reference_key], tuple(expected[key].shape)
        if key == "encoder.embed.weight":
            shape = (options.embed_dim, options.in_channels, *[options.patch_size] * options.ndim)
        if weight.shape != shape:
            raise InputError(f"the authors' {reference_key} is {tuple(weight.shape)}, but this network needs {shape}.")
        if key == "encoder.embed.weight":
            weight = weight.movedim(1, -1).flatten(1)
        elif ".merge." in key:
            order = PATCH_MERGE_ORDER[options.ndim]
            permutation = [order.index(offset) for offset in sorted(order)]
            weight = weight.unflatten(-1, (len(order), -1))[..., permutation, :].flatten(-2)
        converted[key] = weight
    return converted


def _infer_backbone_options(weights: StateDict) -> dict[str, Any]:
    embed_dim, channels, *patch = weights[_EMBEDDING_KEY].shape
    blocks = [re.fullmatch(r"transformer\.layers\.(\d+)\.blocks\.\d+\.norm1\.weight", key) for key in weights]
    block_stages = [int(block[1]) for block in blocks if block]
    stages = range(max(block_stages) + 1)
    buffers = [key for key in weights if key.endswith((".relative_position_index", ".grid"))]
    # One decoder block for each stage but the last, and then one at half and one at full resolution.
    last_block = len(stages) - (f"up{len(stages)}.conv1.0.weight" not in weights)
    return {
        "ndim": len(patch),
        "in_channels": channels,
        "patch_size": patch[0],
        "embed_dim": embed_dim,
        "depths": [block_stages.count(stage) for stage in stages],
        "heads": [
            weights[_FIRST_BLOCK_KEY.format(stage, "attn.relative_position_bias_table")].shape[1] for stage in stages
        ],
        "mlp_ratio": len(weights[_FIRST_BLOCK_KEY.format(0, "mlp.fc1.weight")]) / embed_dim,
        "qkv_bias": _FIRST_BLOCK_KEY.format(0, "attn.qkv.bias") in weights,
        "patch_norm": "transformer.patch_embed.norm.weight" in weights,
        "position_embedding": "learned" if "transformer.absolute_pos_embed" in weights else "none",
        # Disabling it in the reference implementation keeps the bias table, but removes the index buffer.
        "relative_bias": not buffers or any(key.endswith("_index") for key in buffers),
        "transformer_skips": weights["up0.conv1.0.weight"].shape[1] > embed_dim * 2 ** stages[-1],
        "conv_skips": weights[f"up{stages[-1]}.conv1.0.weight"].shape[1] > embed_dim,
        "half_resolution": last_block < len(stages),
        "head_channels": len(weights[f"up{last_block}.conv2.0.weight"]),
    }


def _infer_window_size(weights: StateDict, ndim: int, shape: tuple[int, ...] | None) -> tuple[int, ...]:
    """Factorize the bias table's row count, one row per offset. The index buffer assigns the sizes to the axes."""
    row_count = len(weights[_FIRST_BLOCK_KEY.format(0, "attn.relative_position_bias_table")])
    sizes = [(span + 1) // 2 for span in range(1, row_count + 1, 2) if row_count % span == 0]
    candidates = product(sizes, repeat=ndim)
    windows = [window for window in candidates if math.prod(2 * size - 1 for size in window) == row_count]
    if (index := weights.get(_FIRST_BLOCK_KEY.format(0, "attn.relative_position_index"))) is not None:
        windows = [
            window for window in windows if index[:, 0].tolist() == _compute_first_bias_indices(window)
        ] or windows
    for default in (tuple(length // 32 for length in shape or ()), PAPER_WINDOW_SIZES[ndim]):
        if default in windows:
            return default
    if len(windows) != 1:
        raise InputError(
            "the attention window cannot be inferred from the buffers. Specify it, as in --set window=5,6,7."
        )
    return windows[0]


def _compute_first_bias_indices(window: tuple[int, ...]) -> list[int]:
    """Compute the first column of the reference implementation's `relative_position_index`."""
    spans = [2 * size - 1 for size in window]
    indices = torch.arange(math.prod(spans)).view(spans)
    return indices[tuple(slice(size - 1, None) for size in window)].flatten().tolist()
