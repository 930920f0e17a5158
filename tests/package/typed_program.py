"""A user's program that mypy checks and that is never executed. An unused `type: ignore` is an error."""

from pathlib import Path
from typing import Any, assert_type

import numpy as np
import torch

import transmorph as tm
from transmorph import Image, read_image


class IdentityStage:
    name = "identity"

    def __call__(self, pair: tm.ImagePair, initial_transform: tm.Transform) -> tm.StageResult:
        return tm.StageResult(initial_transform)


stage: tm.Stage = IdentityStage()
result = tm.register(read_image("fixed.nii.gz"), "moving.nii.gz", stages=[stage, "rigid"], smoothness=2, out="result")
assert_type(result, tm.Result)
assert_type(result.warped, Image)
assert_type(tm.register(["t1.nii", "t2.nii"], ["t1_b.nii", "t2_b.nii"], model=tm.load_model("brain")), tm.Result)
assert_type(tm.register("atlas.nii.gz", ["a.nii.gz", "b.nii.gz"], out="cohort"), dict[str, dict[str, Any]])
assert_type(tm.register(pairs="pairs.csv", out="cohort", workers=2), dict[str, dict[str, Any]])
assert_type(tm.apply(result, "labels.nii.gz"), Image)
assert_type(tm.apply(result, result.warped, inverse=True), Image)
assert_type(tm.apply(result, np.zeros((5, 3))), np.ndarray)
assert_type(tm.apply(result, "labels.nii.gz", "warped.nii.gz"), Path)
assert_type(tm.read_transform("result"), tm.Transform)
assert_type(tm.load_model("brain"), torch.nn.Module)
assert_type(tm.losses.LocalNCC(window=9), tm.losses.LocalNCC)
assert_type(tm.__version__, str)

tm.regitser("fixed.nii.gz", "moving.nii.gz")  # type: ignore[attr-defined]
tm.register("fixed.nii.gz", "moving.nii.gz", smoothnes=2)  # type: ignore[call-overload]
tm.register("fixed.nii.gz", "moving.nii.gz", smoothness="high")  # type: ignore[call-overload]
tm.template("subjects.csv", "template", stage="rigid")  # type: ignore[call-arg]
tm.label("image.nii.gz", "atlases.csv", refine="yes")  # type: ignore[arg-type]
tm.measure("baseline.nii.gz", "follow_up.nii.gz", quality=2)  # type: ignore[arg-type]
tm.apply(result, "labels.nii.gz", invert=True)  # type: ignore[call-overload]
tm.losses.LocalNCC(window="9")  # type: ignore[arg-type]
