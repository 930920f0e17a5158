"""Conversion of the TransMorph authors' `.pkl` volumes to images, with subject and case lists."""

import warnings
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from transmorph.errors import InputError, InputWarning
from transmorph.geometry.grid import create_affine_matrix
from transmorph.geometry.image import Image
from transmorph.io.atomic import (
    check_output_directory,
    check_output_file,
    write_directory_atomically,
    write_file_atomically,
)
from transmorph.io.errors import PathName, expand_path, prefix_errors
from transmorph.io.images import check_image_suffix, read_labels, write_image
from transmorph.io.pickles import read_arrays
from transmorph.io.suffixes import PICKLE_SUFFIX, get_image_stem
from transmorph.io.tables import encode_csv, escape_formula, format_csv_records
from transmorph.workflows.convert.submission import is_directory_path

_LIA_AXES = np.array([[-1.0, 0, 0], [0, 0, 1], [0, -1, 0]])
_SPLIT_BY_DIRECTORY = {"train": "train", "all": "train", "val": "val", "test": "test"}
_INTENSITY_TOLERANCE = 0.01  # Beyond the authors' range of [0, 1].

ManifestRow = dict[str, str]


def find_volume_files(source: Path) -> list[Path]:
    """Find pickled volumes.

    Args:
        source: a file, or a directory that is searched recursively.

    Returns:
        The sorted `.pkl` files, excluding hidden ones.
    """
    files = sorted(source.rglob("*")) if source.is_dir() else [source]
    return [file for file in files if file.suffix.lower() == PICKLE_SUFFIX and not file.name.startswith(".")]


def convert_volumes(source: Path, output_path: PathName, overwrite: bool) -> None:
    """Convert pickled volumes to NIfTI files with CSV lists, or one volume to an image file.

    Args:
        source: a `.pkl` file, or a directory of them.
        output_path: a directory, or an image file. In the latter case, labels are written to `<stem>_labels`.
        overwrite: whether a previous output may be replaced.
    """
    if not is_directory_path(output_path):
        _write_subject(source, expand_path(output_path), overwrite)
        return
    files = find_volume_files(source)
    check_output_directory(output_path, overwrite, files, ())
    rows = []
    with write_directory_atomically(output_path, overwrite, files) as staging_directory:
        for file in files:
            name = (file.relative_to(source) if source.is_dir() else Path(file.name)).with_suffix("")
            splits = (_SPLIT_BY_DIRECTORY.get(part.lower()) for part in name.parent.parts)
            split = next(filter(None, splits), "")
            rows.append({"id": name.as_posix().replace("/", "_"), "split": split})
            for role, image in read_volumes(file).items():
                rows[-1][role] = f"{name.as_posix()}_{role}.nii.gz"
                write_image(image, staging_directory / rows[-1][role])
        for list_name, list_rows in _create_lists(rows).items():
            if list_rows:
                (staging_directory / list_name).write_bytes(_encode_list(list_rows))


def read_volumes(path: Path) -> dict[str, Image]:
    """Read the arrays of a pickle as images. It has no header, so the authors' geometry is assumed: 1 mm, LIA.

    Args:
        path: the `.pkl` file.

    Returns:
        The images by list column: `image` and `labels`, or `moving`, `fixed` and their label maps.
    """
    arrays = read_arrays(path)
    with prefix_errors(path):
        shapes = [array.shape for array in arrays]
        if len(arrays) not in (1, 2, 4) or len(set(shapes)) > 1 or len(shapes[0]) != 3:
            raise InputError(
                f"it contains arrays of the shapes {shapes}. Give (image, labels), (moving, fixed) or "
                "(moving, fixed, moving labels, fixed labels), all of one 3-D shape."
            )
        has_labels = len(arrays) == 2 and np.array_equal(arrays[1], arrays[1].round())
        roles = ("image", "labels") if has_labels or len(arrays) == 1 else ("moving", "fixed")
        affine = create_affine_matrix(_LIA_AXES, -_LIA_AXES @ shapes[0] / 2)
        names = (*roles, "moving_labels", "fixed_labels")
        images = {role: Image.from_array(array, affine, role) for role, array in zip(names, arrays, strict=False)}
        for role, image in images.items():
            if role.endswith("labels"):
                read_labels(image)
            elif image.numpy().min() < -_INTENSITY_TOLERANCE or image.numpy().max() > 1 + _INTENSITY_TOLERANCE:
                message = f"{path}: its intensities are outside the authors' range of [0, 1]. They are not rescaled."
                warnings.warn(f"{message} Check that it is 1 mm and LIA.", InputWarning, stacklevel=2)
        return images


def _write_subject(source: Path, output_path: Path, overwrite: bool) -> None:
    suffix, images = check_image_suffix(output_path), read_volumes(source)
    if "image" not in images:
        raise InputError(f"{output_path}: {source} contains a moving and a fixed image. Name a directory for them.")
    labels_path = output_path.with_name(f"{get_image_stem(output_path)}_labels{suffix}")
    paths = {"image": output_path, "labels": labels_path}
    for role in images:
        check_output_file(paths[role], overwrite, [source])
    with ExitStack() as stack:
        for role, image in images.items():
            write_image(image, stack.enter_context(write_file_atomically(paths[role])))


def _create_lists(rows: list[ManifestRow]) -> dict[str, list[ManifestRow]]:
    """Return the rows of each CSV list, by file name. As in the paper, an atlas is the moving image of every case."""
    atlas = next((row for row in rows if row["id"].lower() == "atlas" and "image" in row), None)
    subjects = [row for row in rows if "image" in row and row is not atlas]
    cases = [row for row in rows if "fixed" in row]
    if atlas:
        for row in subjects:
            columns = _assign_role(row, "fixed") | _assign_role(atlas, "moving")
            cases.append({"id": row["id"], "split": row["split"], **columns})
    held_out = {f"cases_{split}.csv": [row for row in cases if row["split"] == split] for split in ("val", "test")}
    return {"subjects.csv": subjects, "cases.csv": cases} | held_out


def _assign_role(subject: ManifestRow, role: str) -> ManifestRow:
    return {role: subject["image"], f"{role}_labels": subject.get("labels", "")}


def _encode_list(rows: list[ManifestRow]) -> bytes:
    def escape_cell(column: str, cell: str) -> str:
        escaped = escape_formula(cell)
        # An apostrophe would change a path, so a path that starts like a formula is prefixed with "./" instead.
        return escaped if column == "id" or escaped == cell else f"./{cell}"

    records = [{column: escape_cell(column, cell) for column, cell in row.items()} for row in rows]
    return encode_csv(format_csv_records(records))
