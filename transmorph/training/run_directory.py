"""The output directory of a training run: its model, checkpoints and logs, and the fingerprint that they record."""

import json
import os
from contextlib import AbstractContextManager
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from transmorph import __version__
from transmorph.errors import InputError
from transmorph.execution.fingerprint import compute_digest, compute_input_digest
from transmorph.execution.run_directory import lock_directory, read_record, write_record
from transmorph.io.atomic import check_output_file
from transmorph.io.errors import expand_path
from transmorph.io.versions import NewerFormatError
from transmorph.networks.checkpoint.card import write_model_card
from transmorph.networks.checkpoint.lightning import load_checkpoint
from transmorph.networks.checkpoint.model import TrainedModel
from transmorph.training.config import RENAMED_OPTIONS, TrainConfig, flatten_config
from transmorph.training.data.splits import DataSplits

FORMAT_VERSION = 1  # Of outcome.json.
_LOCK_TIMEOUT_SECONDS = 10  # Forked loader workers of a killed run hold its lock until they exit.
_MAX_LISTED_CHANGES = 4
# These affect only where and how fast a run executes. Files are hashed by content, so they can be moved.
_IGNORED_OPTIONS = {
    *("out", "overwrite", "device", "devices", "nodes", "threads", "compile", "save_seconds", "network.checkpointing"),
    *(f"data.{name}" for name in ("workers", "cache_gb", "batch_size", "subjects", "pairs", "atlas", "atlas_labels")),
    *("data.val_fraction", "data.fold_count", "data.fold"),  # The splits that they select are hashed.
    *(f"trainer.{name}" for name in ("log_every_n_steps", "enable_model_summary", "enable_progress_bar", "profiler")),
}
_BUDGET_OPTIONS = ("steps", "minutes", "epochs")
# Any key may be added below these. Any other key that a run of format 1 lacks is a later option.
_OPEN_GROUPS = ("network.", "loss.similarity.", "loss.terms.", "optimizer.", "scheduler.", "trainer.accumulate")
_FORMER_OPTIMIZERS = {"adam": "Adam", "adamw": "AdamW", "adamax": "Adamax"}
_DERIVED_KEY_DESCRIPTIONS = {
    "batch": "the pairs per step (data.batch_size, devices, nodes)",
    "scans": "the images or their list",
    "init": "init",
}


class RunDirectory:
    """Reads and writes the files of one run. The constructor writes nothing.

    Args:
        config: The run's options.
        splits: Its input files, whose content is part of the fingerprint.
    """

    def __init__(self, config: TrainConfig, splits: DataSplits) -> None:
        self.path, self.overwrite = expand_path(config.out), config.overwrite
        self.model_path, self.log_directory = self.path / "model.safetensors", self.path / "logs"
        self.checkpoint_path = self.path / "checkpoints" / "last.ckpt"
        self.checkpoint_directory = os.path.realpath(self.checkpoint_path.parent)  # As `ModelCheckpoint` spells it.
        self._best_path, self._format_1_path = self.checkpoint_path.with_name("best.ckpt"), self.path / "resume.ckpt"
        self._outcome_path = self.log_directory / "outcome.json"
        for path in (self.model_path, self.checkpoint_path, self._best_path):
            check_output_file(path, overwrite=True, inputs=filter(None, [_get_init_path(config)]))
        self.fingerprint = _compute_fingerprint(config, splits)

    def acquire_lock(self) -> AbstractContextManager[None]:
        """Lock the directory. A cluster job outlives the command that submitted it, so a run can be started twice."""
        return lock_directory(self.path, ".lock", _LOCK_TIMEOUT_SECONDS)

    def load_snapshot(self) -> dict[str, Any] | None:
        """Load the last checkpoint. Without `overwrite`, the files of a different run are an `InputError`.

        Returns:
            The checkpoint of an interrupted run with this fingerprint, or without `overwrite` of any run that differs
            only by a smaller budget. None means to start from the beginning.
        """
        path, cause = self.checkpoint_path if self.checkpoint_path.exists() else self._format_1_path, None
        has_model = self.model_path.exists()
        try:
            if path.exists():
                checkpoint = load_checkpoint(path)
                stored = checkpoint["identity"]
                larger_limits = {
                    key: self.fingerprint[key]
                    for key in _BUDGET_OPTIONS
                    if not self.overwrite and 0 < (stored[key] or 0) < (self.fingerprint[key] or 0)
                }
                changes = self._describe_changes(stored | larger_limits)
                if not changes and (larger_limits or not (has_model and checkpoint.get("is_finished"))):
                    return checkpoint
                cause = f"this is an unfinished run with other options ({changes}). Restore those to resume it, choose"
        except NewerFormatError:
            if not self.overwrite:
                raise
        except (LookupError, TypeError, ValueError):
            cause = "this file is corrupt, or not a transmorph checkpoint. Choose"
        if has_model and not self.overwrite:
            raise InputError(
                f"{self.model_path}: a model already exists. Choose another out=, add overwrite=true, or extend that "
                "run by repeating its options with a larger budget."
            )
        if cause and not self.overwrite:
            raise InputError(f"{path}: {cause} another out=, or restart with overwrite=true.")
        return None

    @cached_property
    def log_version(self) -> int:
        """The N of this call's `logs/version_N`."""
        suffixes = (path.name.removeprefix("version_") for path in self.log_directory.glob("version_*"))
        return max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=-1) + 1

    def start_run(self, config: TrainConfig, is_resumed: bool) -> None:
        """Write `config` to settings.yaml. Unless `is_resumed`, delete the checkpoints of an earlier run."""
        if not is_resumed:
            best_paths = self.checkpoint_path.parent.glob("best-v*.ckpt")
            for path in (self._format_1_path, self.checkpoint_path, self._best_path, *best_paths):
                path.unlink(missing_ok=True)
        path = self.log_directory / f"version_{self.log_version}" / "settings.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"# transmorph {__version__}\n{OmegaConf.to_yaml(asdict(config))}", encoding="utf-8")

    def read_outcome(self) -> dict[str, Any] | None:
        """Return the record of `save_results` if the model was trained with this fingerprint, else None."""
        outcome = read_record(self._outcome_path, None if self.overwrite else FORMAT_VERSION)
        is_up_to_date = self.model_path.exists() and not self._describe_changes(outcome.get("identity", {}))
        return outcome if is_up_to_date else None

    def save_results(self, model: TrainedModel, outcome: dict[str, Any]) -> None:
        """Write the model with its card and its record.

        Args:
            model: The trained model.
            outcome: The step count, scores and history of the run.
        """
        self._outcome_path.unlink(missing_ok=True)  # First, so that a kill never leaves the record of another model.
        model.save(self.model_path)
        write_model_card(model, self.path)
        record = outcome | {"parameters": sum(weight.numel() for weight in model.network.parameters())}
        record |= {"transmorph_version": __version__, "identity": self.fingerprint}
        write_record(self._outcome_path, {"format_version": FORMAT_VERSION, **record})
        self._format_1_path.unlink(missing_ok=True)

    def _describe_changes(self, stored: dict[str, Any]) -> str:
        """List how a stored fingerprint, which may use former option names, differs from this one. Empty if equal."""
        stored = {RENAMED_OPTIONS.get(key, key): stored[key] for key in stored}
        if name := stored.pop("optimizer", None):  # The run predates the config groups.
            stored["optimizer._target_"] = f"torch.optim.{_FORMER_OPTIMIZERS.get(name)}"
            stored["scheduler._target_"] = "transmorph.training.schedulers.PolynomialDecay"
            if name == "adamax":
                stored["optimizer.amsgrad"] = self.fingerprint.get("optimizer.amsgrad")
            stored = {
                key: value for key, value in self.fingerprint.items() if not key.startswith(_OPEN_GROUPS)
            } | stored
        keys = [key for key in stored | self.fingerprint if stored.get(key) != self.fingerprint.get(key)]
        changes = [_DERIVED_KEY_DESCRIPTIONS.get(key, f"{key} was {stored.get(key)}") for key in keys]
        if len(changes) > _MAX_LISTED_CHANGES:
            changes[_MAX_LISTED_CHANGES:] = [f"{len(changes) - _MAX_LISTED_CHANGES} more"]
        return "; ".join(changes)


def _compute_fingerprint(config: TrainConfig, splits: DataSplits) -> dict[str, Any]:
    """Return everything that affects the weights, by dotted option name and as JSON values."""
    options = {key: value for key, value in flatten_config(asdict(config)).items() if key not in _IGNORED_OPTIONS}
    options = {key: value for key, value in options.items() if not key.startswith("logger.")}
    options |= {"batch": config.pairs_per_step, "scans": compute_digest(_hash_paths(list(vars(splits).values())))}
    if init_path := _get_init_path(config):
        options["init"] = compute_input_digest(init_path)
    return dict(json.loads(json.dumps(options)))


def _hash_paths(value: Any) -> Any:
    """Replace every path in nested sequences with the digest of its content."""
    return compute_input_digest(value) if isinstance(value, Path) else value and list(map(_hash_paths, value))


def _get_init_path(config: TrainConfig) -> Path | None:
    """Return the file that `init` refers to; None if it is unset or names a bundled model."""
    path = expand_path(config.init or "")
    path = path / "model.safetensors" if path.is_dir() else path
    return path if config.init and path.is_file() else None
