"""The transforms of a series: a directory with one transform file per frame, which ITK and ANTs can read."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid
from transmorph.geometry.transform import Transform
from transmorph.io.errors import PathName, expand_path
from transmorph.io.transforms import FRAME_DIRECTORY, find_frame_files, read_transform, write_transform
from transmorph.io.versions import check_result_version


def get_frame_filename(index: int) -> str:
    """Return the name of a frame's transform file.

    Args:
        index: the zero-based frame index.

    Returns:
        For example, `frame_0007.h5`.
    """
    return f"frame_{index:04}.h5"


class FrameTransforms:
    """A sequence of per-frame transforms, each read on access."""

    def __init__(self, path: PathName) -> None:
        """List the transform files, and check that no frame is missing.

        Args:
            path: a result of `motion`, or its `transforms` subdirectory.
        """
        check_result_version(expand_path(path))
        existing_files = find_frame_files(expand_path(path).absolute())
        self.files = [file.with_name(get_frame_filename(index)) for index, file in enumerate(existing_files)]
        if missing := sorted(set(self.files).difference(existing_files)):
            raise InputError(f"{missing[0]}: this frame's transform is missing. Copy the directory again.")

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Transform:
        return read_transform(self.files[index])

    def __iter__(self) -> Iterator[Transform]:
        return map(read_transform, self.files)


def write_frame_transforms(transforms: Iterable[Transform], result_directory: Path, fixed: Grid, moving: Grid) -> None:
    """Write one transform file per frame, incrementally.

    Args:
        transforms: the transforms, in frame order.
        result_directory: the result, in whose `transforms` subdirectory they are written.
        fixed: the fixed grid to record.
        moving: the moving grid to record.
    """
    for index, transform in enumerate(transforms):
        write_transform(transform, result_directory / FRAME_DIRECTORY / get_frame_filename(index), fixed, moving)
