"""The typed options of a training run. configs/train.yaml has their defaults and descriptions."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from numbers import Real
from operator import attrgetter
from typing import Any

from transmorph.errors import InputError

RENAMED_OPTIONS = {
    "augment.shift": "augment.translation",
    "optimizer.name": "optimizer",
    "optimizer.rate": "optimizer.lr",
    "optimizer.decay": "optimizer.weight_decay",
    "optimizer.clip": "trainer.gradient_clip_val",
    "optimizer.power": "scheduler.power",
    "optimizer.warmup": "scheduler.warmup",
}
"""Current option names by former name. A former name is an error in a config, but is migrated in a stored run."""

_VALID_RANGES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "above 0": (
        lambda value: value > 0,
        "steps minutes epochs threads devices nodes data.batch_size data.channels "
        "data.spacing optimizer.lr validation.times "
        "trainer.accumulate_grad_batches trainer.log_every_n_steps",
    ),
    "0 or more": (
        lambda value: value >= 0,
        "save_seconds data.workers data.cache_gb scheduler.power optimizer.weight_decay validation.pairs "
        "trainer.gradient_clip_val loss.dice "
        "loss.diffusion loss.total_variation loss.bending loss.jacobian loss.inverse loss.landmarks "
        "augment.degrees augment.translation augment.deform augment.gamma augment.bias augment.blur "
        "augment.noise loss.features",
    ),
    "from 0 to 1": (
        lambda value: 0 <= value <= 1,
        "data.val_fraction augment.flip augment.scale augment.contrast augment.mixed augment.strip scheduler.warmup "
        "augment.synthetic augment.self_pair",
    ),
    "2 or more": (lambda value: value >= 2, "data.patch data.fold_count"),
    "from 0 to 2**64 - 1": (lambda value: 0 <= value < 2**64, "seed"),
}
_CHOICES = {"precision": ("auto", "32-true", "bf16-mixed", "16-mixed"), "loss.dice_form": ("overlap", "one-hot")}
# The launch and the fingerprint depend on these arguments of the trainer, so they are moved to the run's own options.
_TRAINER_OPTIONS = {
    "max_steps": "steps",
    "max_epochs": "epochs",
    "max_time": "minutes",
    "accelerator": "device",
    "devices": "devices",
    "num_nodes": "nodes",
    "precision": "precision",
}
_TRAINER_SPELLINGS = {
    "accelerator": {"gpu": "cuda"},
    "precision": {"32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"},
}


@dataclass
class DataConfig:
    """The options under `data`; configs/train.yaml describes the attributes."""

    subjects: str | None
    pairs: str | None
    atlas: str | None
    atlas_labels: str | None
    align: bool
    spacing: list[float] | None
    orientation: str | None
    intensity_range: list[float] | None
    patch: list[int] | None
    batch_size: int
    both_directions: bool
    workers: int | None
    cache_gb: float
    val_fraction: float | None
    fold_count: int | None
    fold: int | None
    channels: int | None
    _target_: str | None
    arguments: dict[str, Any] | None

    def __post_init__(self) -> None:
        if self.arguments and not self._target_:
            raise InputError("data.arguments is set without data._target_. Set both, or neither.")
        if not self._target_ and bool(self.subjects) == bool(self.pairs):
            raise InputError(
                "Set the training data: either data.subjects=SUBJECTS.csv (or a directory), or data.pairs=CASES.csv."
            )
        if self.atlas and self.pairs:
            raise InputError("data.atlas requires data.subjects, and cannot be combined with data.pairs.")
        if self.atlas_labels and not self.atlas:
            raise InputError("data.atlas_labels is set without data.atlas. Set both, or neither.")
        bounds = self.intensity_range
        if bounds and not (len(bounds) == 2 and bounds[0] < bounds[1]):
            raise InputError(f"data.intensity_range={bounds} must be [low,high].")
        if self.fold is not None and not self.fold_count:
            raise InputError(f"data.fold={self.fold} needs the number of folds. Set data.fold_count, such as 5.")
        if self.fold is not None and self.fold not in range(self.fold_count or 0):
            raise InputError(
                f"data.fold={self.fold} must be from 0 to data.fold_count - 1, but data.fold_count={self.fold_count}."
            )
        if self.fold_count and self.val_fraction is not None:
            raise InputError("data.fold_count and data.val_fraction both select the validation subjects. Set one.")

    def validate_ndim(self, ndim: int) -> None:
        """Reject options that do not match the dimensionality of the images.

        Args:
            ndim: 2 or 3.
        """
        for name, lengths in (("data.patch", self.patch), ("data.spacing", self.spacing)):
            if lengths and len(lengths) not in (1, ndim):
                raise InputError(f"{name}={lengths} needs one number, or {ndim} for these {ndim}-D images.")
        letters = (self.orientation or "").upper()
        axes = [axis for axis in ("RL", "AP", "SI") if set(axis) & set(letters)]
        if letters and not len(axes) == len(letters) == ndim:
            raise InputError(
                f"data.orientation={letters} needs a letter of RASLPI for each of {ndim} axes, such as {'RAS'[:ndim]}."
            )


@dataclass
class AugmentConfig:
    """The options under `augment`; configs/train.yaml describes the attributes."""

    flip: float
    degrees: float
    translation: float
    scale: float
    deform: float
    gamma: float
    contrast: float
    mixed: float
    bias: float
    blur: float
    noise: float
    strip: float
    synthetic: float
    self_pair: float
    transforms: list[Any] | None

    @property
    def label_option(self) -> str | None:
        """The first option in use that needs label maps, or None."""
        return next((f"augment.{name}" for name in ("strip", "synthetic") if getattr(self, name)), None)


@dataclass
class LossConfig:
    """The options under `loss`; configs/train.yaml describes the attributes."""

    similarity: dict[str, Any]
    diffusion: float
    dice: float
    dice_form: str
    total_variation: float
    bending: float
    jacobian: float
    inverse: float
    landmarks: float
    features: float
    terms: dict[str, Any]


@dataclass
class ValidationConfig:
    """The options under `validation`; configs/train.yaml describes the attributes."""

    times: int
    pairs: int


@dataclass
class TrainConfig:
    """All options of a run, validated on construction; configs/train.yaml describes the attributes."""

    out: str
    overwrite: bool
    init: str | None
    seed: int
    steps: int | None
    minutes: float | None
    epochs: float | None
    save_seconds: float | None
    device: str
    devices: int
    nodes: int
    threads: int | None
    precision: str
    compile: bool
    network: dict[str, Any]
    data: DataConfig
    augment: AugmentConfig
    loss: LossConfig
    validation: ValidationConfig
    optimizer: dict[str, Any]
    scheduler: dict[str, Any]
    trainer: dict[str, Any]
    logger: dict[str, Any] = field(default_factory=dict)
    callbacks: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not (self.init or {"name", "_target_"} & set(self.network)):
            raise InputError("The network has no name. Choose one with network=NAME.")
        for key in flatten_config(asdict(self)).keys() & RENAMED_OPTIONS.keys():
            raise InputError(f"The option {key} was renamed to {RENAMED_OPTIONS[key]}. --help lists every option.")
        for argument, name in _TRAINER_OPTIONS.items():
            if (value := self.trainer.pop(argument, None)) is not None:
                setattr(self, name, _convert_trainer_argument(argument, value))
        if self.steps is None and self.minutes is None and self.epochs is None:
            raise InputError("Set a budget: steps=N or minutes=N.")
        validate_ranges(flatten_config(asdict(self)))
        for name, (*choices, last_choice) in _CHOICES.items():
            if (value := attrgetter(name)(self)) not in (*choices, last_choice):
                raise InputError(f"Unknown {name} {value!r}. Use {', '.join(choices)} or {last_choice}.")

    @property
    def pairs_per_step(self) -> int:
        """The global batch size, over all ranks."""
        return self.data.batch_size * self.devices * self.nodes

    def validate_ndim(self, ndim: int) -> None:
        """Reject options that do not match the dimensionality of the images.

        Args:
            ndim: 2 or 3.
        """
        self.data.validate_ndim(ndim)
        for name, value in (("ndim", ndim), ("in_channels", 2 * (self.data.channels or 1))):
            if self.network.get(name, value) != value:
                raise InputError(f"network.{name} is derived from the images, and is {value} for these. Omit it.")


def _convert_trainer_argument(name: str, value: Any) -> Any:
    """Convert the value of a key of `_TRAINER_OPTIONS` to that of the run's option."""
    if name in _TRAINER_SPELLINGS:
        return _TRAINER_SPELLINGS[name].get(str(value), str(value))
    if name == "max_time":
        try:
            units = ("days", "hours", "minutes", "seconds")
            parts = value if isinstance(value, dict) else dict(zip(units, map(int, str(value).split(":")), strict=True))
            return timedelta(**parts) / timedelta(minutes=1)
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"trainer.max_time={value} must be DD:HH:MM:SS, or a dict such as {{hours:2}}.") from error
    if value == -1 and name.startswith("max_"):
        return None
    if type(value) is not int or value < 1:
        remedy = " Select the first GPU with device=cuda:N." if name == "devices" else ""
        raise InputError(f"trainer.{name}={value} must be a count of 1 or more.{remedy}")
    return value


def validate_ranges(options: dict[str, Any]) -> None:
    """Reject a number outside the range of its option.

    Args:
        options: Any of the options, by dotted key.
    """
    for description, (is_valid, names) in _VALID_RANGES.items():
        for name in names.split():
            value = options.get(name)
            numbers = [] if value is None else value if isinstance(value, list) else [value]
            if not all(isinstance(number, Real) and math.isfinite(number) and is_valid(number) for number in numbers):
                raise InputError(f"{name}={value} must be {description}.")


def flatten_config(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested dictionaries.

    Args:
        config: The nested options.
        prefix: Prepended to every key.

    Returns:
        The leaf values by dotted key.
    """
    options: dict[str, Any] = {}
    for key, value in config.items():
        options |= flatten_config(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return options
