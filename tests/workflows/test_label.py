import numpy as np
import pytest
import torch
import typer
from scipy import ndimage
from typer.testing import CliRunner

from tests.helpers.phantoms import replace_data
from tests.helpers.training import create_subject
from transmorph import Image, InputError, read_image, register, write_image
from transmorph.cli.commands import label as command
from transmorph.errors import InputWarning
from transmorph.evaluation.overlap import compute_mean_dice
from transmorph.workflows.label import label

SLICE_SHAPE = (56, 64, 1)
FAST_OPTIONS = {"quality": "fast"}


@pytest.fixture(scope="module")
def subjects():
    """The target image with its ground-truth labels, three atlas images, and their label maps."""
    return create_subject(0, SLICE_SHAPE), *zip(
        *(create_subject(index, SLICE_SHAPE) for index in (1, 2, 3)), strict=True
    )


@pytest.fixture(scope="module")
def fused(subjects):
    (image, _), atlases, labels = subjects
    return label(image, atlases, labels=labels, **FAST_OPTIONS)


def test_label_fusion_exceeds_dice_of_every_single_atlas(subjects, fused):
    (image, expected), atlases, labels = subjects
    single_atlas_dice = [
        register(image, atlas, fixed_labels=expected, moving_labels=atlas_labels, **FAST_OPTIONS).metrics["after"][
            "dice"
        ]
        for atlas, atlas_labels in zip(atlases, labels, strict=True)
    ]
    is_correct = fused.labels.data == expected.data
    assert compute_mean_dice(expected.data, fused.labels.data) > max(single_atlas_dice)
    assert fused.confidence.data[is_correct].mean() > fused.confidence.data[~is_correct].mean() + 0.2


def test_failed_atlases_do_not_affect_result(subjects, fused):
    (image, _), atlases, labels = subjects
    noise = Image.from_array(
        ndimage.gaussian_filter(np.random.default_rng(0).random(SLICE_SHAPE), 1.0), image.grid.affine
    )
    invalid_atlases, invalid_labels = (
        [noise, replace_data(image, 0 * image.data)],
        [replace_data(labels[0], 0 * labels[0].data + 2)] * 2,
    )
    with pytest.warns(InputWarning, match="atlas [45] is excluded"):
        actual = label(image, [*atlases, *invalid_atlases], labels=[*labels, *invalid_labels], **FAST_OPTIONS)
    assert torch.equal(actual.labels.data, fused.labels.data)
    assert [row["id"] for row in actual.atlases if not row["used"]] == ["4", "5"]
    with pytest.raises(InputError, match="no atlas could be registered"):
        label(image, invalid_atlases, labels=invalid_labels, **FAST_OPTIONS)


def test_command_accepts_shell_expanded_atlas_files(subjects, fused, tmp_path):
    (image, _), atlases, labels = subjects
    write_image(image, tmp_path / "scan.nii")
    for index, (atlas, atlas_labels) in enumerate(zip(atlases, labels, strict=True)):
        write_image(atlas, tmp_path / "atlases" / f"{index}.nii")
        write_image(
            replace_data(atlas_labels, atlas_labels.data.int() * 100_000), tmp_path / "atlases" / f"{index}_seg.nii"
        )
    app = typer.Typer()
    app.command()(command.label)

    def run_command(out, *options):
        arguments = [
            tmp_path / "scan.nii",
            "--atlases",
            *(tmp_path / "atlases").iterdir(),
            "-o",
            tmp_path / out,
            *options,
        ]
        return CliRunner().invoke(app, [*map(str, arguments), "--quality", "fast"], catch_exceptions=False).output

    assert "Used 3 of 3 atlases" in run_command("out.nii.gz", "--confidence")
    assert torch.equal(read_image(tmp_path / "out.nii.gz").data, fused.labels.data.int() * 100_000)
    assert (tmp_path / "out_preview.png").exists() and (tmp_path / "out_confidence.nii.gz").exists()
    with pytest.raises(InputError, match="exists"):
        run_command("out.nii.gz")
    with pytest.raises(InputError, match="would replace this input"):
        run_command("atlases/1_seg.nii", "--overwrite")


def test_label_requires_atlas_label_maps(subjects):
    with pytest.raises(InputError, match="No atlas has a label map"):
        label(subjects[0][0], subjects[1])


def test_target_image_is_excluded_from_atlases(subjects, fused, tmp_path):
    (image, expected), atlases, labels = subjects
    for index, (atlas, atlas_labels) in enumerate(zip((image, *atlases), (expected, *labels), strict=True)):
        write_image(atlas, tmp_path / f"{index}.nii")
        write_image(atlas_labels, tmp_path / f"{index}_seg.nii")
    with pytest.warns(InputWarning, match="is excluded from them"):
        actual = label(tmp_path / "0.nii", tmp_path, **FAST_OPTIONS)
    assert torch.equal(actual.labels.data, fused.labels.data)
    with pytest.raises(InputError, match="only atlas is the target image"):
        label(tmp_path / "0.nii", str(tmp_path / "0*"))
