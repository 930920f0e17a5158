"""Conversion of registration results to a Learn2Reg submission directory."""

from itertools import chain

from transmorph.errors import InputError
from transmorph.io.atomic import check_output_directory, write_directory_atomically
from transmorph.io.datasets.learn2reg import format_pair_name, get_manifest_path
from transmorph.io.datasets.manifests import read_cases
from transmorph.io.errors import PathName, expand_path, prefix_errors, require_file
from transmorph.io.images import ImageSource, read_grid
from transmorph.io.suffixes import get_image_suffix
from transmorph.io.transforms import is_transform_path, write_transform
from transmorph.workflows.evaluate.transform_paths import resolve_transform_paths
from transmorph.workflows.transform_chain import get_input_paths, read_transform_chain

SubmissionEntry = tuple[PathName, ImageSource, ImageSource]
"""A transform, and the fixed and the moving image if they are known."""


def write_submission(
    entry: SubmissionEntry, output_directory: PathName, pairs: PathName | None, format: str | None, overwrite: bool
) -> int:
    """Write `disp_<fixed>_<moving>.nii.gz` for each result, atomically.

    Args:
        entry: a transform, a result or a directory of results, and the images if known.
        output_directory: the submission directory.
        pairs: a case list that selects and names the results, or None for all results.
        format: the format of the input transforms, or None to detect it.
        overwrite: whether a previous submission may be replaced.

    Returns:
        The number of files written.
    """
    entries = _find_entries(*entry) if pairs is None else _read_entries(entry[0], pairs)
    inputs = get_input_paths(*chain.from_iterable(entries.values()), pairs and get_manifest_path(pairs))
    check_output_directory(output_directory, overwrite, inputs, entries)
    with write_directory_atomically(output_directory, overwrite, inputs) as staging_directory:
        for name, (source, *images) in entries.items():
            fixed, moving = (None if image is None else read_grid(image) for image in images)
            transforms = read_transform_chain(source, fixed, moving, format)
            fixed, moving = fixed or transforms.target_grid, moving or transforms.source_grid
            write_transform(transforms.to_transform(), staging_directory / name, fixed, moving, "learn2reg")
    return len(entries)


def _find_entries(source: PathName, fixed: ImageSource, moving: ImageSource) -> dict[str, SubmissionEntry]:
    """Name each entry after its result directory, which `register` named after the dataset's pair."""
    path = require_file(source)
    if path.is_file() or (path / "transform.h5").exists():
        images = [get_input_paths(image) for image in (fixed, moving)]
        name = format_pair_name(images[0][0], images[1][0]) if all(images) else path.resolve().name.partition(".")[0]
        return {_format_file_name(name): (source, fixed, moving)}
    results = sorted(file.parent for file in path.glob("[!.]*/transform.h5"))
    if not results:
        raise InputError(f"{source}: this directory contains no results. Name the output directory of register.")
    return {_format_file_name(result.name): (result, fixed, moving) for result in results}


def _read_entries(source: PathName, pairs: PathName) -> dict[str, SubmissionEntry]:
    entries: dict[str, SubmissionEntry] = {}
    for case in read_cases(pairs, for_evaluation=True):
        (transform,) = resolve_transform_paths(case, source)
        with prefix_errors(f"case {case.id}"):
            require_file(transform)
            if (name := _format_file_name(format_pair_name(case.fixed, case.moving))) in entries:
                raise InputError(f"an earlier case is also called {name}. List each pair of subjects once.")
        entries[name] = transform, case.fixed, case.moving
    return entries


def _format_file_name(name: str) -> str:
    return f"disp_{name}.nii.gz"


def is_directory_path(output_path: PathName) -> bool:
    """Test whether an output path denotes a directory.

    Args:
        output_path: need not exist.

    Returns:
        True for an existing directory, or a name without an image, transform or .npz suffix.
    """
    path = expand_path(output_path)
    return path.is_dir() or not (get_image_suffix(path) or is_transform_path(path) or path.suffix.lower() == ".npz")
