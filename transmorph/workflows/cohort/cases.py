"""The cases of a cohort: the rows of a case list, or many moving images and one fixed image."""

import glob
import os
import re
import warnings
from collections import defaultdict
from dataclasses import dataclass, fields, replace
from os import PathLike
from pathlib import Path
from typing import Any

from transmorph.errors import InputError, InputWarning
from transmorph.io.atomic import MANIFEST_NAME
from transmorph.io.datasets.manifests import (
    RegistrationCase,
    create_directory_name,
    is_image_file,
    match_subject_files,
    read_cases,
)
from transmorph.io.errors import PathName, expand_path, require_file
from transmorph.io.images import read_grid
from transmorph.io.sidecars import find_data_files
from transmorph.workflows.register.inputs import RegistrationInputs
from transmorph.workflows.transform_chain import ensure_list


@dataclass(frozen=True)
class CohortJob:
    """One case of a cohort.

    Attributes:
        id: The case ID.
        inputs: Its images, masks, labels and points.
        directory: Its result directory.
        protected_paths: The inputs of any case that are inside `directory`, and must not be overwritten.
        private_directories: The path prefixes that the cohort's files omit, longest first.
    """

    id: str
    inputs: RegistrationInputs
    directory: Path
    protected_paths: tuple[Path, ...] = ()
    private_directories: tuple[str, ...] = ()

    def shorten_paths(self, text: str) -> str:
        """Remove `private_directories` from the paths in `text`, since users share a cohort's directory."""
        for directory in self.private_directories:
            text = re.sub(rf"(?<![\w./\\-]){re.escape(directory)}", "", text)
        return text


def is_cohort(fixed: Any, moving: Any) -> bool:
    """Return whether the arguments of `register` describe many cases.

    Args:
        fixed: One image, or a list of channels.
        moving: A glob pattern or a list of files makes a cohort. If `fixed` is a list too, a list holds channels.
    """
    if isinstance(moving, list | tuple) and not isinstance(fixed, list | tuple):
        return bool(moving) and all(isinstance(entry, str | PathLike) for entry in moving)
    return _is_pattern(moving)


def collect_jobs(shared_inputs: RegistrationInputs, pairs: PathName | None, output_directory: Path) -> list[CohortJob]:
    """Create one job per case.

    Args:
        shared_inputs: Defaults for the inputs that a case leaves empty. An error in them would fail every case, so
            it is raised here.
        pairs: A case list, or None to take the cases from `shared_inputs.moving`.
        output_directory: The cohort's directory.

    Returns:
        The jobs, in the order of the cases.
    """
    if pairs is None:
        cases = _list_moving_cases(shared_inputs, output_directory)
    else:
        cases = read_cases(pairs, for_evaluation=True)
    shared_inputs = replace(shared_inputs, moving=None)
    for path in shared_inputs.get_paths():
        require_file(path)
    jobs = []
    for case in cases:
        inputs = replace(shared_inputs, **_get_case_inputs(case, include_fixed=pairs is not None))
        jobs.append(CohortJob(case.id, inputs, output_directory / case.directory_name))
    _validate_shared_annotations(shared_inputs, jobs)
    inputs_by_directory = defaultdict(list)
    for path in dict.fromkeys(path for job in jobs for path in job.inputs.get_protected_paths()):
        for directory in _get_ancestor_directories(path):
            inputs_by_directory[directory].append(path)
    private_directories = _find_private_directories(jobs, pairs, output_directory)
    return [
        replace(
            job,
            protected_paths=tuple(inputs_by_directory[_resolve_path(job.directory)]),
            private_directories=private_directories,
        )
        for job in jobs
    ]


def derive_short_ids(paths: list[str]) -> list[str]:
    """Derive unique IDs from file names, and include the directories only if the names repeat.

    Args:
        paths: Relative paths with forward slashes and without suffixes.

    Returns:
        One ID per path.
    """
    paths = [os.fsencode(path).decode(errors="backslashreplace") for path in paths]
    candidates = [path.rpartition("/")[2] for path in paths], [path.replace("/", "_") for path in paths]
    return next((ids for ids in candidates if len(set(ids)) == len(ids)), paths)


def _find_private_directories(jobs: list[CohortJob], pairs: PathName | None, output_directory: Path) -> tuple[str, ...]:
    """Return the directories of the list and the output, and the one that each column's outside paths have in common.

    What remains of a path is relative to the list, or is the part that distinguishes the cases.
    """
    parents = defaultdict(list)
    for job in jobs:
        for name, value in vars(job.inputs).items():
            for path in (Path(source) for source in ensure_list(value) if isinstance(source, str | PathLike)):
                if path.is_absolute() or path.parts[:1] == ("..",):
                    parents[name, path.parts[:2]].append(path.parent)
    directories = {os.path.commonpath(paths) for paths in parents.values()} | {str(output_directory.absolute())}
    directories |= {str(expand_path(pairs).parent)} if pairs else set()
    return tuple(sorted((directory.rstrip(os.sep) + os.sep for directory in directories), key=len, reverse=True))


def _validate_shared_annotations(shared_inputs: RegistrationInputs, jobs: list[CohortJob]) -> None:
    """Reject labels or points that are shared by different images, since their scores would be wrong."""
    for name in ("fixed_labels", "fixed_points", "moving_labels", "moving_points"):
        annotation, role = getattr(shared_inputs, name), name.partition("_")[0]
        if annotation is None:
            continue
        images = [getattr(job.inputs, role) for job in jobs if getattr(job.inputs, name) is annotation]
        if len(paths := {_resolve_path(image) for image in images if isinstance(image, Path)}) > 1:
            raise InputError(
                f"One file is passed as {name} for {len(paths)} different {role} images. "
                f"Pass one file per image, in the column {name} of a case list."
            )


def _get_case_inputs(case: RegistrationCase, include_fixed: bool) -> dict[str, Any]:
    """Return the non-empty columns of a case, by the field names of `RegistrationInputs`."""
    inputs = {field.name: path for field in fields(RegistrationInputs) if (path := getattr(case, field.name, None))}
    for name in ("fixed_mask", "moving_mask"):
        if name in inputs and inputs[name].name.lower() == "auto" and not os.path.lexists(inputs[name]):
            inputs[name] = "auto"
    return {name: path for name, path in inputs.items() if include_fixed or name != "fixed"}


def _get_ancestor_directories(path: Path) -> set[Path]:
    """Return every directory that contains an input, one of its data files, or the target of either's symlink."""
    try:
        files = [expand_path(path), *find_data_files(expand_path(path))]
    except (OSError, ValueError):  # The case that uses this input reports the error.
        return set()
    parents = [parent for file in files for parent in (_resolve_path(file).parent, _resolve_path(file.parent))]
    return {directory for parent in parents for directory in (parent, *parent.parents)}


def _resolve_path(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a symlink loop.


def _is_pattern(source: Any) -> bool:
    return (
        isinstance(source, str | PathLike) and glob.has_magic(str(source)) and not os.path.lexists(expand_path(source))
    )


def _list_moving_cases(shared_inputs: RegistrationInputs, output_directory: Path) -> list[RegistrationCase]:
    """Return one case per moving image. The result is the same whether or not the shell expanded the pattern."""
    if isinstance(shared_inputs.fixed, list | tuple):
        raise InputError("Channels cannot be combined with many moving images. Register each subject separately.")
    read_grid(shared_inputs.fixed, shared_inputs.fixed_series)
    sources: Any = shared_inputs.moving if isinstance(shared_inputs.moving, list | tuple) else [shared_inputs.moving]
    # On a rerun, a recursive pattern also matches the outputs of the first run.
    paths = sorted({path for source in sources for path in _expand_pattern(source)})
    paths = [path for path in paths if not _is_output(path, output_directory)]
    images = [path for path in paths if is_image_file(path) or not os.path.lexists(path)]
    images = images or [path for path in paths if os.path.isdir(path)] or paths  # noqa: PTH112 (pathlib may raise)
    if len({path.is_absolute() for path in images}) > 1:
        images = [path.absolute() for path in images]
    root = Path(os.path.commonpath([path.parent for path in images] or [Path()]))
    subjects = match_subject_files(images, root, sources[0])
    used_paths = {path for subject in subjects for path in (subject.image, subject.labels)}
    if skipped_paths := [path for path in paths if used_paths.isdisjoint((path, path.absolute(), path.parent))]:
        message = (
            f"{len(skipped_paths)} of the moving files, such as {skipped_paths[0]}, are skipped: their names indicate "
            "masks, label maps or non-image files. To register them, name them in a case list."
        )
        warnings.warn(message, InputWarning, stacklevel=5)
    used_names: set[str] = set()
    return [
        RegistrationCase(
            case_id, create_directory_name(case_id, used_names), Path(), subject.image, moving_labels=subject.labels
        )
        for case_id, subject in zip(derive_short_ids([subject.id for subject in subjects]), subjects, strict=True)
    ]


def _expand_pattern(source: PathName) -> list[Path]:
    if not _is_pattern(source):
        return [expand_path(source)]
    if matches := glob.glob(str(expand_path(source)), recursive=True):  # noqa: PTH207 (it may be absolute)
        return [Path(match) for match in matches]
    raise InputError(f"{source}: there is no such file, and none matches it as a pattern. Check the path.")


def _is_output(path: Path, output_directory: Path) -> bool:
    path, output_directory = _resolve_path(path), _resolve_path(output_directory)
    is_case_file = path.parent.parent == output_directory and os.path.lexists(path.parent / MANIFEST_NAME)
    return is_case_file or path == output_directory
