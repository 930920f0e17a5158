"""The calls that wrote the stored cohort and the stored, interrupted training run."""

from pathlib import Path

import transmorph as tm
from tests.helpers.training import compose_train_config, train_model
from transmorph.training.sweep import Sweep

NETWORK_OPTIONS = {
    "embed_dim": 4,
    "depths": [1],
    "heads": [2],
    "window": 2,
    "mlp_ratio": 1.0,
    "head_channels": 2,
    "drop_path": 0.0,
    "half_resolution": True,
    "norm": "none",
    "passes": [1],
    "cues": False,
}
TRAIN_OVERRIDES = [
    *("data.pairs=scans/cases.csv", "data.align=false", "steps=4", "save_seconds=0", "device=cpu", "precision=32-true"),
    *(f"++network.{name}={value}" for name, value in NETWORK_OPTIONS.items()),
]


def run_cohort(**options):
    return tm.register(pairs="scans/cases.csv", out="cohort", stages="rigid", workers=0, device="cpu", **options)


def run_training(*overrides):
    return train_model("run", *overrides, base_overrides=TRAIN_OVERRIDES)


def is_sweep_job_finished(*overrides):
    """Return whether a sweep would skip the stored run."""
    sweep = Sweep(Path())
    sweep.start()
    return bool(
        sweep.read_finished_outcome(compose_train_config("out=run", *overrides, base_overrides=TRAIN_OVERRIDES))
    )
