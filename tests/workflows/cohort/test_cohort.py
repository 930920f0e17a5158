"""Cohorts that run in the calling process."""

import json
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import transmorph as tm
from tests.helpers.cohorts import SLICE_GRID, read_output_bytes, read_summary, study, write_cases, write_scan  # noqa: F401
from tests.helpers.phantoms import create_head_phantom, replace_data
from transmorph.cli.main import main
from transmorph.errors import InputWarning
from transmorph.execution.fingerprint import compute_digest
from transmorph.io import atomic
from transmorph.networks.checkpoint.model import TrainedModel
from transmorph.registration.config import RegistrationConfig
from transmorph.stage import StageResult
from transmorph.workflows.cohort import FailedCases
from transmorph.workflows.cohort.ranking import rank_cases
from transmorph.workflows.cohort.store import CaseStatus

pytestmark = pytest.mark.usefixtures("study")


def run_cohort(**options):
    """Run the cohort, and return the IDs of the cases that were computed."""
    computed_ids = []

    def record_case(case, metrics):
        if not metrics["skipped"]:
            computed_ids.append(case)

    source = {} if "moving" in options else {"pairs": "cases.csv"}
    tm.register(**source | {"out": "out", "stages": "rigid", "workers": 0, "finished": record_case} | options)
    return computed_ids


def collect_errors(**options):
    with pytest.raises(FailedCases) as raised:
        run_cohort(**options)
    return raised.value.errors


def run_command(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["transmorph", *arguments])
    try:
        return main()
    except SystemExit as system_exit:
        return system_exit.code or None


def write_noise(name):
    tm.write_image(
        tm.Image(torch.rand(1, *SLICE_GRID.shape, generator=torch.Generator().manual_seed(0)), SLICE_GRID), name
    )


@dataclass
class IdentityStage:
    """A custom stage. With `gain=0`, it raises an exception on b.nii."""

    gain: float = 1.0
    name: str = "identity"

    def __call__(self, pair, initial_transform):
        if self.gain == 0 and pair.images[1].name.endswith("b.nii"):
            raise ZeroDivisionError("a bug")
        return StageResult(initial_transform)


def test_failed_cases_rank_first_and_do_not_affect_others(monkeypatch, capsys):
    Path("truncated.nii").write_bytes(Path("a.nii").read_bytes()[:900])
    write_noise("noise.nii")
    write_cases({name: f"{name}.nii" for name in ("a", "noise", "truncated", "b", "missing")})
    arguments = ["register", "--pairs", "cases.csv", "-o", "out", "--stages", "rigid", "--workers", "0"]
    assert "2 of 5 cases could not run" in run_command(monkeypatch, *arguments)
    output = capsys.readouterr()
    assert "2 ok, 1 failed, 2 error" in output.out
    assert "missing: could not run. missing.nii: there is no such file" in output.err
    rows = read_summary()
    assert list(rows) == ["truncated", "missing", "noise", "a", "b"]
    assert rows["truncated"]["reasons"].startswith("truncated.nii: ")
    assert float(rows["b"]["local_ncc"]) == pytest.approx(
        json.loads(Path("out/b/metrics.json").read_text())["after"]["local_ncc"], abs=1e-6
    )
    assert {path.name for path in Path("out").glob("[!.]*")} == {"a", "b", "noise", "index.html", "summary.csv"}

    write_cases({name: f"{name}.nii" for name in ("a", "noise")})
    assert run_command(monkeypatch, *arguments) is None
    assert "'failed' for 'noise'" in run_command(monkeypatch, *arguments, "--strict")
    assert "2 done already" in capsys.readouterr().out
    assert Path("out/b/transform.h5").exists()


def test_unexpected_exception_is_recorded_for_its_case():
    assert collect_errors(stages=[IdentityStage(0)]) == {"b": "Unexpected ZeroDivisionError: a bug"}


def test_infer_runs_cohort_with_register_options(monkeypatch):
    monkeypatch.setenv("HYDRA_FULL_ERROR", "0")
    write_noise("noise.nii")
    arguments = ["infer", "stages=rigid", "fixed=fixed.nii", "moving=[a.nii,noise.nii]", "out=out"]
    assert "'failed' for 'noise'" in run_command(
        monkeypatch, *arguments, "workers=0", "strict=true", "uncertainty=true"
    )
    assert float(read_summary()["a"]["median_uncertainty_mm"]) > 0


def test_rerun_recomputes_only_changed_cases():
    assert run_cohort() == ["a", "b", "c"]
    before = read_output_bytes("out")
    os.utime("a.nii", (0, 0))
    assert run_cohort(threads=1) == []
    assert read_output_bytes("out") == before
    original_stat = Path("b.nii").stat()
    write_scan("b.nii", 9)
    os.utime("b.nii", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert run_cohort() == ["b"]
    Path("out/a/warped.nii.gz").unlink()
    Path("out/c/transform.h5").write_bytes(b"")
    assert run_cohort() == ["a", "c"]
    write_cases({"a": "a.nii"})
    mask = create_head_phantom(SLICE_GRID)[1]
    for change in ({"overwrite": True}, {"outputs": "jacobian"}, {"fixed_mask": mask}, {"stages": "affine"}):
        assert run_cohort(**change) == ["a"]
        assert run_cohort(**change | {"overwrite": False}) == []
    assert not Path("out/a/jacobian.nii.gz").exists()


def test_fingerprint_depends_on_stage_attributes():
    def create_closure(gain):
        return lambda pair, initial_transform: gain

    def create_variants():
        losses = (tm.losses.LocalNCC(window=window) for window in (5, 7))
        return [
            IdentityStage(1),
            IdentityStage(2),
            create_closure(1),
            create_closure(2),
            tm.Dense(),
            tm.Dense(smoothness=2),
            *map(tm.Dense, losses),
        ]

    digests = list(map(compute_digest, create_variants()))
    assert len(set(digests)) == len(digests)
    assert list(map(compute_digest, create_variants())) == digests
    write_cases({"a": "a.nii"})
    assert [run_cohort(stages=[IdentityStage(gain)]) for gain in (1, 1, 2)] == [["a"], [], ["a"]]


def test_fingerprint_depends_on_model_weights():
    def compute_model_digest(model):
        return compute_digest(RegistrationConfig(model=model).get_fingerprint_data())

    model = TrainedModel.load("brain")
    model.save("one.safetensors")
    shutil.copy("one.safetensors", "copy.safetensors")
    module = tm.load_model("brain")
    before = compute_model_digest("one.safetensors"), compute_model_digest(module)
    for network in (model.network, module):
        next(network.parameters()).data.flatten()[0] += 0.001
    model.save("one.safetensors")
    assert compute_model_digest("copy.safetensors") == before[0] != compute_model_digest("one.safetensors")
    assert compute_model_digest(tm.load_model("brain")) == before[1] != compute_model_digest(module)


def test_rerun_preserves_foreign_and_edited_files():
    tm.register("fixed.nii", "a.nii", stages="rigid", out="out/a")
    single_metrics = Path("out/a/metrics.json").read_bytes()
    assert "contains an earlier result" in collect_errors()["a"]
    Path("out/b/notes.txt").write_text("user notes")
    shutil.copy("out/b/warped.nii.gz", "out/c/warped.nii.gz")
    edited = Path("out/c/warped.nii.gz").read_bytes()
    errors = collect_errors(stages="affine")
    assert list(errors) == ["a", "c"]
    assert "was changed after it was written" in errors["c"]
    assert "earlier result" in read_summary()["c"]["notes"]
    assert Path("out/a/metrics.json").read_bytes() == single_metrics
    assert Path("out/c/warped.nii.gz").read_bytes() == edited
    assert run_cohort(stages="affine", overwrite=True) == ["a", "b", "c"]
    assert Path("out/b/notes.txt").read_text() == "user notes"


def test_case_does_not_overwrite_input_of_another_case():
    run_cohort()
    write_cases({"a": "a.nii", "d": "out/a/warped.nii.gz"})
    assert "would replace this input" in collect_errors(overwrite=True)["a"]


@pytest.mark.parametrize("name", ["summary.csv", "index.html"])
def test_edited_or_foreign_summary_is_rejected_before_any_work(name):
    write_cases({"a": "a.nii"})
    run_cohort()
    Path("other").mkdir()
    for out in ("out", "other"):
        with Path(out, name).open("a") as file:
            file.write("my findings")
        with pytest.raises(tm.InputError, match="Rename or delete it"):
            run_cohort(out=out, overwrite=True)
        assert Path(out, name).read_text().endswith("my findings")
    assert [path.name for path in Path("other").iterdir()] == [name]


def test_locked_directory_is_rejected():
    with FileLock("out/.transmorph-cohort/lock"), pytest.raises(tm.InputError, match="another run"):
        run_cohort()


def test_summary_is_reset_before_any_result_changes():
    run_cohort()
    observed_statuses = []

    def raise_interrupt(case, metrics):
        observed_statuses.append({row["status"] for row in read_summary().values()})
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_cohort(stages="affine", finished=raise_interrupt)
    assert observed_statuses == [{"pending"}]
    assert [row["status"] for row in read_summary().values()] == ["pending", "pending", "ok"]
    assert "has not finished" in Path("out/index.html").read_text()
    assert run_cohort(stages="affine") == ["b", "c"]


def test_rerun_recovers_from_kill_between_any_two_renames(monkeypatch):
    write_cases({"a": "a.nii"})
    run_cohort(stages=[IdentityStage(1)])
    replace_files, rename, snapshots = atomic.replace_files, Path.rename, []

    def snapshot_and_rename(source, target):
        snapshots.append(shutil.copytree("out", f"killed{len(snapshots)}"))
        return rename(source, target)

    def replace_with_snapshots(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(Path, "rename", snapshot_and_rename)
            replace_files(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(atomic, "replace_files", replace_with_snapshots)
        run_cohort()
    assert len(snapshots) > 10
    for out in snapshots:
        # From the first rename on, the journal completes the new result, which is then not recomputed.
        assert run_cohort(out=out) == (["a"] if out == snapshots[0] else [])
        assert read_output_bytes(out) == read_output_bytes("out")
        assert not list(Path(out).rglob(".transmorph-p*"))


def test_pattern_and_shell_expansion_give_same_cases(monkeypatch):
    for seed, subject in enumerate(("s1", "s2")):
        write_scan(f"scans/{subject}/t1.nii", seed + 1)
    tm.write_image(create_head_phantom(SLICE_GRID)[1], "scans/s1/t1_labels.nii")
    tm.write_image(create_head_phantom(SLICE_GRID)[1], "scans/s2/t1_mask.nii")
    with pytest.warns(InputWarning, match="t1_mask.nii, are skipped"):
        assert run_cohort(fixed="fixed.nii", moving="scans/**/*.nii*", out="scans/out") == ["s1_t1", "s2_t1"]
    assert Path("scans/out/s1_t1/warped_labels.nii.gz").exists()
    before = read_output_bytes("scans/out")
    files = map(str, Path("scans").rglob("*.nii*"))  # With the first run's outputs.
    with pytest.warns(InputWarning):
        assert not run_command(monkeypatch, "register", "fixed.nii", *files, "-o", "scans/out", "--stages", "rigid")
    assert read_output_bytes("scans/out") == before


def test_warnings_are_recorded_for_their_case():
    image = tm.read_image("b.nii")
    tm.write_image(replace_data(image, torch.cat((image.data, image.data))), "b.nii")
    with pytest.warns(InputWarning, match="^b: .*their mean"):
        run_cohort()
    run_cohort()
    assert ["their mean" in row["notes"] for row in read_summary().values()] == [False, True, False]


def test_case_list_accepts_auto_mask():
    Path("lists").mkdir()
    Path("lists/cases.csv").write_text("id,fixed,moving,fixed_mask\na,../fixed.nii,../a.nii,Auto\n")
    assert run_cohort(pairs="lists/cases.csv") == ["a"]


def test_summary_escapes_spreadsheet_formulas():
    write_cases({"=1+1": "a.nii", "b": "@SUM(A1).nii", "Summary.csv": "c.nii"})
    assert list(collect_errors()) == ["b", "Summary.csv"]
    rows = read_summary()
    assert rows["'=1+1"]["status"] == "ok"
    assert rows["b"]["reasons"].startswith("'@SUM")
    assert rows["b"]["moving"] == "'@SUM(A1).nii"


def test_rank_cases_uses_one_sided_distance():
    dice = {"median": 0.8, "lower": 0.75, "best": 1.0, "outlier": 0.3, "higher": 0.85}
    cases = [CaseStatus(name, {"verdict": "ok", "after": {"dice": value}}) for name, value in dice.items()]
    ranked = rank_cases([*cases, CaseStatus("flagged", {"verdict": "check"}), CaseStatus("errored", error="missing")])
    assert [case.case_status.id for case in ranked] == [
        "errored",
        "flagged",
        "outlier",
        "lower",
        "median",
        "best",
        "higher",
    ]
    assert ranked[2][1:] == (pytest.approx(0.5 / (1.4826 * 0.05), abs=0.01), "low Dice")


def test_label_map_shared_by_different_images_is_rejected():
    tm.write_image(create_head_phantom(SLICE_GRID)[1], "labels.nii")
    for cases in ({}, {"fixed": "fixed.nii", "moving": ["a.nii", "b.nii", "c.nii"]}):
        with pytest.raises(tm.InputError, match="moving_labels for 3 different moving images"):
            run_cohort(**cases, moving_labels="labels.nii")
    assert not Path("out").exists()
    Path("cases.csv").write_text("id,fixed,moving\na,a.nii,fixed.nii\nb,b.nii,./fixed.nii\n")
    assert run_cohort(moving_labels="labels.nii") == ["a", "b"]
