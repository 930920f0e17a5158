"""The backbone's options, and the validation that all network options share."""

import math
import re
from dataclasses import asdict, dataclass, fields
from typing import Any

from transmorph.errors import InputError

OPTION_CHOICES = {
    "ndim": (2, 3),
    "patch_size": (2, 4, 8, 16),
    "position_embedding": ("none", "sin", "learned"),
    "norm": ("instance", "none"),
    "padding": ("zeros", "replicate"),
}
PAPER_WINDOW_SIZES = {2: (8, 8), 3: (5, 6, 7)}  # In tokens, by ndim.
TIMM_PREFIX = "timm:"
MAX_INTEGRATION_STEPS = 20  # Squarings in scaling and squaring.


@dataclass(frozen=True)
class NetworkOptions:
    """A group of network options. Each `require_*` method raises an `InputError` that names the invalid option."""

    def to_dict(self) -> dict[str, Any]:
        """Convert the options to JSON types.

        Returns:
            Every option by name, with tuples as lists.
        """
        return {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}

    def require_condition(self, name: str, condition: bool, expected: str) -> None:
        """Reject an option unless a condition holds.

        Args:
            name: the option's name.
            condition: whether its value is valid.
            expected: a description of the valid values, for the message.
        """
        if not condition:
            raise InputError(f"network option {name}={getattr(self, name)!r} must be {expected}.")

    def require_choice(self, name: str, choices: tuple[Any, ...] = (True, False)) -> None:
        """Reject an option that is not one of `choices`.

        Args:
            name: the option's name.
            choices: the valid values. A float is rejected even if it equals one of them.
        """
        value, expected = getattr(self, name), f"one of {', '.join(map(repr, choices))}"
        self.require_condition(name, value in choices and not isinstance(value, float), expected)

    def require_positive_int(self, *names: str) -> None:
        """Reject options that are not positive integers.

        Args:
            names: the options' names.
        """
        for name in names:
            self.require_condition(name, _is_positive_int(getattr(self, name)), "a positive integer")

    def require_positive_ints(self, *names: str) -> None:
        """Reject options that are not non-empty sequences of positive integers, and store the others as tuples.

        Args:
            names: the options' names.
        """
        for name in names:
            items = tuple(value) if hasattr(value := getattr(self, name), "__iter__") else ()
            is_valid = bool(items) and all(map(_is_positive_int, items))
            self.require_condition(name, is_valid, "a list of positive integers")
            object.__setattr__(self, name, items)

    def require_in_range(self, name: str, min_value: float, exclusive_max: float = math.inf) -> None:
        """Reject an option that is not a number in [min_value, exclusive_max).

        Args:
            name: the option's name.
            min_value: the inclusive lower bound.
            exclusive_max: the exclusive upper bound.
        """
        value, upper_bound = getattr(self, name), f" and below {exclusive_max:g}" if exclusive_max < math.inf else ""
        is_valid = isinstance(value, int | float) and min_value <= value < exclusive_max
        self.require_condition(name, is_valid, f"at least {min_value:g}{upper_bound}")


@dataclass(frozen=True)
class BackboneOptions(NetworkOptions):
    """The options of the Swin encoder and the convolutional decoder. The defaults are the paper's base network.

    Attributes:
        ndim: the number of spatial axes, 2 or 3.
        in_channels: the channel count of both images together.
        patch_size: voxels per token along each axis.
        embed_dim: the channel count of the first stage; each later stage doubles it.
        depths: the number of blocks in each stage.
        heads: the number of attention heads in each stage.
        window: the attention window in tokens, per axis or as one number. If empty, the paper's.
        mlp_ratio: the hidden width of a block's MLP divided by the block's width.
        qkv_bias: add a bias to queries, keys and values.
        patch_norm: apply layer norm after the patch embedding.
        position_embedding: `none`, `sin` or `learned`.
        relative_bias: learn an attention bias for each offset within a window.
        transformer_skips: use skip connections from the encoder's stages.
        conv_skips: use skip connections from the images, at resolutions finer than the tokens.
        head_channels: the channel count of the last decoder block.
        drop_path: the stochastic depth rate of the last block; it rises linearly from 0.
        half_resolution: stop the decoder one level early and upsample the field.
        norm: the decoder's normalization, `instance` or `none`.
        padding: the padding mode of the decoder's convolutions.
        dropout: the dropout rate in attention, in the MLPs and on the skip connections from the images.
        checkpointing: use gradient checkpointing.
        encoder: `swin`, or in 2-D `timm:NAME`, which replaces the Swin encoder and ignores its options.
        pretrained: initialize a timm encoder with its published weights, which are downloaded.
    """

    ndim: int = 3
    in_channels: int = 2
    patch_size: int = 4
    embed_dim: int = 96
    depths: tuple[int, ...] = (2, 2, 4, 2)
    heads: tuple[int, ...] = (4, 4, 8, 8)
    window: tuple[int, ...] = ()
    mlp_ratio: float = 4.0
    qkv_bias: bool = False
    patch_norm: bool = True
    position_embedding: str = "none"
    relative_bias: bool = True
    transformer_skips: bool = True
    conv_skips: bool = True
    head_channels: int = 16
    drop_path: float = 0.3
    half_resolution: bool = False
    norm: str = "instance"
    padding: str = "zeros"
    dropout: float = 0.0
    checkpointing: bool = False
    encoder: str = "swin"
    pretrained: bool = False

    def __post_init__(self) -> None:
        boolean_choices = {field.name: (True, False) for field in fields(self) if field.type is bool}
        for name, choices in (OPTION_CHOICES | boolean_choices).items():
            self.require_choice(name, choices)
        self.require_positive_int("in_channels", "embed_dim", "head_channels")
        has_hidden_units = isinstance(self.mlp_ratio, int | float) and self.mlp_ratio * self.embed_dim >= 1
        self.require_condition("mlp_ratio", has_hidden_units, "a number, at least 1 / embed_dim")
        self.require_in_range("drop_path", 0, 1)
        self.require_in_range("dropout", 0, 1)
        is_timm = bool(re.fullmatch(rf"{TIMM_PREFIX}[\w.-]+", str(self.encoder))) and self.ndim == 2
        self.require_condition("encoder", is_timm or self.encoder == "swin", "swin, or for 2-D images timm:NAME")
        self.require_condition("pretrained", is_timm or not self.pretrained, "false, unless encoder is timm:NAME")

        window = (self.window,) * self.ndim if isinstance(self.window, int) else self.window
        object.__setattr__(self, "window", window or PAPER_WINDOW_SIZES[self.ndim])
        self.require_positive_ints("depths", "heads", "window")
        self.require_condition("window", len(self.window) == self.ndim, f"{self.ndim} integers, or one for all axes")
        per_stage = f"a list with one entry per stage, as depths={list(self.depths)}"
        self.require_condition("heads", len(self.heads) == len(self.depths), per_stage)
        divides = not any(width % heads for width, heads in zip(self.stage_channels, self.heads, strict=True))
        self.require_condition("heads", divides, f"divisors of the stages' channel counts, {list(self.stage_channels)}")

    def to_dict(self) -> dict[str, Any]:
        # `pretrained` only affects the initial weights. Without the default encoder, older releases read the file.
        omitted = ("pretrained", "encoder") if self.encoder == "swin" else ("pretrained",)
        return {name: value for name, value in super().to_dict().items() if name not in omitted}

    @property
    def stage_channels(self) -> tuple[int, ...]:
        """The channel count of each encoder stage, finest first."""
        return tuple(self.embed_dim * 2**stage for stage in range(len(self.depths)))


def _is_positive_int(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0
