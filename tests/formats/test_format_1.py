"""Files of format version 1 remain readable. tests/networks/checkpoint/test_model.py covers model files.

A change that fails here would break users' files too: fix the code, and never regenerate these files.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch

import transmorph as tm
from tests.formats.jobs import is_sweep_job_finished, run_cohort, run_training
from transmorph.workflows.cohort import FailedCases

MAPPED_POINTS = json.loads((Path(__file__).parents[1] / "data" / "formats" / "1" / "points.json").read_bytes())
FIXED_POINTS = np.array(MAPPED_POINTS.pop("fixed"))


def read_values(image):
    return tm.read_image(image).numpy().astype(float)


@pytest.mark.parametrize("name", MAPPED_POINTS)
def test_stored_transform_maps_points_to_recorded_positions(name):
    assert np.linalg.norm(MAPPED_POINTS[name] - FIXED_POINTS, axis=1).mean() > 1
    np.testing.assert_allclose(tm.read_transform(name).map_points(FIXED_POINTS), MAPPED_POINTS[name], atol=1e-3)
    np.testing.assert_allclose(tm.apply(name, np.array(MAPPED_POINTS[name])), FIXED_POINTS, atol=0.05)


def test_apply_resamples_onto_stored_grid():
    labels = tm.apply("result", "scans/moving_labels.nii.gz")
    assert labels.grid.matches(tm.read_image("scans/fixed.nii.gz").grid)
    np.testing.assert_array_equal(read_values(labels), read_values("result/warped_labels.nii.gz"))
    warped = tm.apply("result", "scans/moving.nii.gz", antialias=False)
    np.testing.assert_allclose(read_values(warped), read_values("result/warped.nii.gz"), atol=1)


def test_evaluate_reproduces_stored_dice():
    scores = tm.evaluate("result", fixed_labels="scans/fixed_labels.nii.gz", moving_labels="scans/moving_labels.nii.gz")
    assert scores["dice"] == pytest.approx(json.loads(Path("result/metrics.json").read_bytes())["after"]["dice"])


def test_measure_reproduces_volume_changes():
    rows = tm.measure("result", labels="scans/fixed_labels.nii.gz").volumes
    assert [row["change_pct"] for row in rows] == pytest.approx([-12.025, -9.354, -6.976, -9.302], abs=0.01)


def test_measure_lists_every_template_subject():
    rows = tm.measure("template").volumes
    assert [(row["subject"], row["verdict"]) for row in rows] == [("fixed", "ok"), ("moving", "ok")]


def test_convert_writes_field_that_itk_reads():
    tm.convert("result", "warp.nii.gz")
    field, ras_to_lps = sitk.ReadImage("warp.nii.gz", sitk.sitkVectorFloat64), np.array([-1, -1, 1])
    oracle = sitk.DisplacementFieldTransform(field)
    actual = [ras_to_lps * oracle.TransformPoint((ras_to_lps * point).tolist()) for point in FIXED_POINTS]
    np.testing.assert_allclose(actual, MAPPED_POINTS["result"], atol=1e-3)


def test_register_replaces_stored_result_only_with_overwrite():
    pair = "scans/fixed.nii.gz", "scans/moving.nii.gz"
    with pytest.raises(tm.InputError, match="earlier result"):
        tm.register(*pair, out="result", stages="rigid")
    tm.register(*pair, out="result", stages="rigid", overwrite=True)
    assert not Path("result/warped_labels.nii.gz").exists()


def test_apply_reproduces_stored_motion_correction():
    corrected = read_values(tm.apply("motion", "scans/series.nii.gz", fill=np.nan))
    is_inside = ~np.isnan(corrected)  # Outside, the stored frames hold the fill value of their release.
    assert is_inside.mean() > 0.95
    np.testing.assert_allclose(corrected[is_inside], read_values("motion/corrected.nii.gz")[is_inside], atol=1)


def test_stored_cohort_is_recomputed_once():
    """Its fingerprints are outdated, but its results are recognized as a cohort's and so may be replaced."""
    skipped_flags = []
    for _ in range(2):
        metrics = run_cohort(finished=lambda case_id, metrics: skipped_flags.append(metrics["skipped"]))
        assert metrics["one"]["verdict"] == "ok"
    assert skipped_flags == [False, True]
    np.testing.assert_allclose(
        tm.read_transform("cohort/one").map_points(FIXED_POINTS), MAPPED_POINTS["cohort/one"], atol=1
    )


def test_stored_cohort_keeps_edited_file():
    Path("cohort/one/report.html").write_text("My notes")
    with pytest.raises(FailedCases) as raised:
        run_cohort(quality="fast")
    assert "report.html: this was changed" in raised.value.errors["one"]
    assert Path("cohort/one/report.html").read_text() == "My notes"


def test_stored_checkpoint_resumes():
    tm.load_model(run_training())
    outcome = json.loads(Path("run/logs/outcome.json").read_bytes())
    assert (outcome["resumed_after"], outcome["steps"]) == (2, 4)
    resumed = tm.load_model("run").state_dict()
    # The stored steps ran on another CPU. Without the optimizer's state, weights would differ by over 1e-5.
    torch.testing.assert_close(resumed, tm.load_model(run_training("overwrite=true")).state_dict(), atol=1e-6, rtol=0)


def test_stored_checkpoint_keeps_its_best_weights(monkeypatch):
    expected = torch.load("validated_run/resume.ckpt")["snapshot"]["best_weights"]
    monkeypatch.setattr("transmorph.training.validation.compute_selection_score", lambda scores: 0.0)
    run_training("out=validated_run", "data.pairs=scans/validated.csv", "validation.times=2", "optimizer=adamax")
    torch.testing.assert_close(tm.load_model("validated_run").state_dict(), expected, atol=0, rtol=0)
    outcome = json.loads(Path("validated_run/logs/outcome.json").read_bytes())
    assert ([entry["step"] for entry in outcome["history"]], outcome["kept"]["step"]) == ([2, 4], 2)
    assert outcome["kept"]["val/initial_dice"] > 0


def test_stored_checkpoint_compares_renamed_option():
    assert torch.load("run/resume.ckpt")["identity"]["augment.shift"] == 0
    with pytest.raises(tm.InputError, match=r"\(augment\.translation was 0\.0\)"):
        run_training("augment.translation=1")


def test_stored_outcome_with_renamed_option_counts_as_finished():
    stored_fingerprint = torch.load("run/resume.ckpt")["identity"]
    run_training()
    outcome_path = Path("run/logs/outcome.json")
    outcome_path.write_text(json.dumps(json.loads(outcome_path.read_bytes()) | {"identity": stored_fingerprint}))
    assert is_sweep_job_finished()
    assert not is_sweep_job_finished("augment.translation=1")
