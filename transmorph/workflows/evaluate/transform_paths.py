"""Resolution of the transform paths of each case in a case list."""

from os import PathLike
from pathlib import Path

from transmorph.errors import InputError
from transmorph.io.datasets.learn2reg import format_pair_name
from transmorph.io.datasets.manifests import RegistrationCase
from transmorph.io.errors import expand_path
from transmorph.io.transforms.voxel_fields import VOXEL_FIELD_SUFFIXES
from transmorph.workflows.transform_chain import TransformSource, ensure_list


def resolve_transform_paths(case: RegistrationCase, transforms: TransformSource) -> list[str]:
    """Resolve the transform paths of one case.

    Args:
        case: a row of the case list.
        transforms: directories of results or of Learn2Reg displacement fields, or paths that contain `{id}`.

    Returns:
        One path for each entry of `transforms`.
    """
    if not all(isinstance(entry, str | PathLike) for entry in ensure_list(transforms)):
        raise InputError("With pairs, transform must be a results directory or a path that contains {id}.")
    return [_resolve_path(case, str(entry)) for entry in ensure_list(transforms)]


def _resolve_path(case: RegistrationCase, pattern: str) -> str:
    if "{id}" in pattern:
        return pattern.replace("{id}", case.directory_name)
    if not is_submission(pattern):
        return str(Path(pattern) / case.directory_name)
    stems = [format_pair_name(case.fixed, case.moving, with_modalities=modalities) for modalities in (False, True)]
    stems.append(case.directory_name)
    files = [expand_path(pattern) / f"disp_{stem}{suffix}" for stem in stems for suffix in VOXEL_FIELD_SUFFIXES]
    return str(next((file for file in files if file.exists()), files[0]))


def is_submission(transform: TransformSource) -> bool:
    """Detect a Learn2Reg submission.

    Args:
        transform: the transform argument of `evaluate`.

    Returns:
        Whether it is a single directory that contains `disp_*` files and no registration results.
    """
    directory, *remaining = ensure_list(transform)
    if remaining or not isinstance(directory, str | PathLike):
        return False
    return any(expand_path(directory).glob("disp_*")) and not any(expand_path(directory).glob("*/transform.h5"))
