"""Image file suffixes, and the reader for each."""

from collections.abc import Iterable
from pathlib import Path

from transmorph.errors import InputError

READER_BY_SUFFIX = {
    **dict.fromkeys((".nii", ".nii.gz", ".nii.bz2", ".hdr", ".hdr.gz", ".img", ".img.gz"), "nifti"),
    **dict.fromkeys((".mgz", ".mgh", ".mnc", ".mnc.gz"), "nifti"),
    **dict.fromkeys((".mha", ".mhd"), "metaimage"),
    **dict.fromkeys((".nrrd", ".nhdr"), "nrrd"),
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp"), "raster"),
    **dict.fromkeys((".dcm", ".ima"), "dicom"),
}
"""The module of `transmorph.io.images` that reads each suffix."""
PICKLE_SUFFIX = ".pkl"


def get_image_suffix(path: Path) -> str:
    """Return the image suffix of a path.

    Args:
        path: the file, which is not opened.

    Returns:
        The suffix in lower case, including any `.gz`. Empty if it is not an image suffix.
    """
    return next((suffix for suffix in READER_BY_SUFFIX if path.name.lower().endswith(suffix)), "")


def get_image_stem(path: Path) -> str:
    """Return the file name without its image suffix.

    Args:
        path: the file, which is not opened.

    Returns:
        For example, `scan` for `scan.nii.gz`.
    """
    return path.name[: len(path.name) - len(get_image_suffix(path))]


def reject_pickles(files: Iterable[Path]) -> None:
    """Raise an `InputError` that suggests `convert` if any file is a pickle.

    Args:
        files: paths that were expected to be images.
    """
    for file in (file for file in files if file.suffix.lower() == PICKLE_SUFFIX):
        raise InputError(
            f"{file}: a pickle is not read as an image. If it is one of the TransMorph authors' volumes, "
            "run `transmorph convert FILE_OR_DIRECTORY images`, which writes NIfTI files and their lists."
        )
