"""`compare` on squares that are translated by known distances, with our results and ITK's transform files."""

import contextlib
import csv
import shutil
import warnings
from html.parser import HTMLParser
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import SimpleITK as sitk
from typer.testing import CliRunner

import transmorph as tm
from transmorph.cli.main import app
from transmorph.errors import InputWarning
from transmorph.report.comparison.figures import wrap_label
from transmorph.report.comparison.latex import escape_latex
from transmorph.report.comparison.panel import CaseSlices
from transmorph.workflows.compare.methods import read_times

CASE_COUNT, SQUARE_WIDTH, OFFSET = 7, 10, 8
LABEL_NAME = r"=<script>$x_1$ & 5% \input{a}"
METHODS = {"exact": "exact/{id}.tfm", "partial": ["partial/{id}_0.tfm", "partial/{id}_1.tfm"]}


def write_translation(path, millimetres):
    Path(path).parent.mkdir(exist_ok=True)
    sitk.WriteTransform(sitk.TranslationTransform(3, (-millimetres, 0, 0)), path)  # Along RAS x.


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    """In case N, the chain `partial` leaves an error of N mm."""
    with contextlib.chdir(directory := tmp_path_factory.mktemp("study")):
        for role, start in (("fixed", 10), ("moving", 10 + OFFSET)):
            labels = np.zeros((40, 30, 1), np.uint8)
            labels[start : start + SQUARE_WIDTH, 3:13], labels[start : start + SQUARE_WIDTH, 16:26] = 1, 5
            tm.write_image(tm.Image.from_array(labels, np.eye(4)), f"{role}.nii")
            Path(f"{role}.csv").write_text(f"r,a,s\n{start},5,0\n{start},20,0\n")
        rows = ["id,fixed,moving,fixed_labels,moving_labels,fixed_points,moving_points"]
        for index in range(1, CASE_COUNT + 1):
            rows.append(f"{index},fixed.nii,moving.nii,fixed.nii,moving.nii,fixed.csv,moving.csv")
            write_translation(f"exact/{index}.tfm", OFFSET)
            write_translation(f"partial/{index}_0.tfm", OFFSET)
            write_translation(f"partial/{index}_1.tfm", -index)
        Path("cases.csv").write_text("\n".join(rows))
        Path("names.csv").write_text(f"id,name\n1,{LABEL_NAME}\n")
        Path("times.csv").write_text("method;id;seconds\n" + "".join(f"partial;{n};{n},5\n" for n in range(1, 8)))
    return directory


@pytest.fixture
def study(study_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(study_directory, tmp_path, dirs_exist_ok=True))


def get_summary(result, method, metric, structure=None):
    return next(row for row in result["summary"] if tuple(row.values())[:3] == (method, metric, structure))


def read_records(path):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_scores_match_closed_forms_and_evaluate(study):
    result = tm.compare(METHODS, pairs="cases.csv", times="times.csv", label_names={1: "square", 5: "square"})
    errors = np.arange(1, CASE_COUNT + 1)
    expected = {"dice": 1 - errors / SQUARE_WIDTH, "hd95_mm": errors, "tre_mm": errors, "seconds": errors + 0.5}
    for metric, values in expected.items():
        actual = get_summary(result, "partial", metric)
        assert (actual["mean"], actual["sd"]) == pytest.approx((values.mean(), values.std(ddof=1)))
    assert get_summary(result, "partial", "dice", "square")["p_holm"] == pytest.approx(2 / 2**CASE_COUNT)
    assert get_summary(result, "partial", "seconds")["p_value"] is None  # The reference has no times.
    assert get_summary(result, "Unregistered", "tre_mm")["mean"] == OFFSET
    assert (result["median_case"], result["missing"]) == ("4", [])
    for metric, value in tm.evaluate(METHODS["partial"], pairs="cases.csv")["mean"].items():
        if metric in ("dice", "hd95_mm", "tre_mm", "folded_pct", "sdlogj"):
            assert get_summary(result, "partial", metric)["mean"] == pytest.approx(value, abs=1e-8)


def test_own_results_supply_time_and_verdict_and_unreadable_result_is_reported(study):
    registration = tm.register("fixed.nii", "moving.nii", stages="moments", out="ours/1")
    Path("ours/2").mkdir()
    Path("ours/2/transform.h5").write_text("truncated")
    with pytest.warns(InputWarning, match="excluded from all statistics, because ours lacks it"):
        result = tm.compare({"ours": "ours"}, pairs="cases.csv")
    assert result["cases"] == ["1"]
    assert [row["id"] for row in result["missing"]] == list("234567")
    assert get_summary(result, "ours", "seconds")["mean"] == pytest.approx(registration.metrics["seconds"])
    assert next(row["verdict"] for row in result["scores"] if row["method"] == "ours") == registration.verdict


class PageParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_command_writes_every_format_with_names_as_text_and_reports_missing_case(study):
    Path("partial/3_1.tfm").unlink()
    arguments = ["compare", "_exact=exact/{id}.tfm", "partial=partial/{id}_0.tfm", "--pairs", "cases.csv", "-o", "out"]
    arguments += ["--then", "partial=partial/{id}_1.tfm", "--label-names", "names.csv"]
    with warnings.catch_warnings(record=True, action="always") as caught, mock.patch("gc.freeze"):
        output = CliRunner().invoke(app, arguments, catch_exceptions=False).output
    assert [str(warning.message)[:18] for warning in caught] == ["case 3 is excluded"]
    exclusion = "over 6 of 7 cases. Excluded for a missing result: 3 (partial)."
    assert exclusion in output and "0.583 +- 0.232*" in output

    page = PageParser("out/index.html")
    assert page.tags.count("img") == 4 and "script" not in page.tags
    assert {LABEL_NAME, "Label 5", "0.583 ± 0.232*"} <= set(page.texts)
    assert {row["structure"] for row in read_records("out/summary.csv")} == {"", f"'{LABEL_NAME}", "Label 5"}
    excluded = [row for row in read_records("out/scores.csv") if row["id"] == "3" and not row["structure"]]
    assert [(row["dice"], row["included"]) for row in excluded] == [("0.2", "False"), ("1.0", "False"), ("", "False")]
    assert exclusion in Path("out/summary.tex").read_text()
    expected_name = r"=\textless{}script\textgreater{}\$x\_1\$ \& 5\% \textbackslash{}input\{a\} &"
    assert expected_name in Path("out/dice_by_structure.tex").read_text()
    assert "A significant difference needs at least 7 cases" in Path("out/dice_by_structure.tex").read_text()
    assert "needs at least" not in output
    assert [path.read_bytes()[:5] for path in Path("out").glob("*.pdf")] == [b"%PDF-"] * 4
    with pytest.raises(tm.InputError, match="earlier result"):
        tm.compare(METHODS, pairs="cases.csv", out="out")


def test_escape_latex_handles_row_starts_ligatures_and_unicode():
    assert escape_latex("[a]--b\n") == "{[}a{]}{-}{-}b "
    assert escape_latex("λ=1 Co\u0302lon 肝") == r"$\lambda$=1 Côlon {\ifdefined\Umathchar 肝\else[U+809D]\fi}"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": {"a": "absent"}}, "method a has no result for any case"),
        ({"methods": {"a": "exact/1.tfm"}}, r"a path with \{id\}"),
        ({"methods": {"Unregistered": "exact/{id}.tfm"}}, "always listed"),
        ({"methods": {"a": tm.Affine()}}, "must be a results directory"),
        ({"methods": ["exact"]}, "must map 1 to 12 names"),
        ({"format": {"other": "fsl"}}, "one of the methods"),
        ({"format": {"exact": "fsl"}}, "No case has a usable result"),
        ({"label_names": {"1": "a"}}, "integer IDs"),
        ({"label_names": ["a"]}, "must be a path or a mapping"),
        ({"times": {"exact": 1}}, "must be the path of a CSV"),
        ({"times": "padded_ids.csv"}, "no `id` of exact is in the case list"),
        ({"times": "names.csv"}, "`method`, `id` and `seconds`"),
        ({"pairs": "images.csv"}, "no case has labels or landmarks"),
        ({"pairs": "typo.csv"}, r"case 2: .*lables\.nii"),
    ],
)
def test_invalid_input_is_rejected_without_output(study, options, message):
    Path("images.csv").write_text("fixed,moving\nfixed.nii,moving.nii")
    Path("padded_ids.csv").write_text("method,id,seconds\nexact,001,5")
    Path("typo.csv").write_text(
        "id,fixed,moving,fixed_labels,moving_labels\n2,fixed.nii,moving.nii,fixed.nii,lables.nii"
    )
    with pytest.raises(tm.InputError, match=message):
        tm.compare(**{"methods": METHODS, "pairs": "cases.csv", "out": "out"} | options)
    assert not Path("out").exists()


def test_times_of_misspelled_method_are_reported(study):
    Path("times.csv").write_text("method,id,seconds\nexact,1,5\nPartial,1,7")
    with pytest.warns(InputWarning, match="the times of 'Partial' are ignored"):
        assert read_times("times.csv", list(METHODS), ["1"])["exact", "1"] == 5


def test_command_accepts_equals_signs_in_names_and_paths(study):
    Path("exact").rename("lr=1")
    arguments = ["compare", "lr=1", "A=lr=1/{id}.tfm", "λ=0.5=partial/{id}_0.tfm", "--then", "λ=0.5=lr=1/{id}.tfm"]
    with mock.patch("transmorph.workflows.compare.workflow.compare") as compare, mock.patch("gc.freeze"):
        CliRunner().invoke(app, [*arguments, "--pairs", "cases.csv", "-o", "out"], catch_exceptions=False)
    expected = {"lr=1": ["lr=1"], "A": ["lr=1/{id}.tfm"], "λ=0.5": ["partial/{id}_0.tfm", "lr=1/{id}.tfm"]}
    assert compare.call_args.args == (expected,)


def test_wrap_label_breaks_between_words():
    assert wrap_label("Hippocampus_anterior left", 16).splitlines() == ["Hippocampus_", "anterior left"]


def test_repeated_name_is_not_taken_for_a_chain(study):
    with pytest.raises(tm.InputError, match="--then a=PATH"), mock.patch("gc.freeze"):
        CliRunner().invoke(app, ["compare", "a=x", "a=y", "--pairs", "cases.csv", "-o", "out"], catch_exceptions=False)


def test_panel_shows_acquisition_plane_with_true_jacobian_and_displacement():
    labels = np.zeros((20, 5, 16), np.uint8)
    labels[2:6, 1, 3:7], labels[4:12, 3, 4:12] = 1, 1
    image = tm.Image.from_array(labels, np.diag([1.0, 6, 1, 1]))  # Thick coronal slices.
    slices = CaseSlices("case", image, image, image)
    slices.add_method("scaled", tm.Affine(np.diag([1, 1.5, 1, 1]) + 2 * np.eye(4, k=3)))
    assert (slices.view.name, slices.labels.shape, slices.labels.sum()) == ("Coronal", (16, 20), 64)
    np.testing.assert_allclose(slices.methods["scaled"].jacobian, 1.5, rtol=1e-5)
    # The patient's right is on the left of the screen.
    np.testing.assert_allclose(slices.methods["scaled"].displacement.mean((1, 2)), (-2, 0), atol=1e-5)
