"""Format conversion of images, transforms, models and the TransMorph authors' files."""

from pathlib import Path
from typing import TYPE_CHECKING

from transmorph.errors import InputError
from transmorph.geometry.jacobian import compute_jacobian_map
from transmorph.geometry.transform import DisplacementFieldTransform
from transmorph.io.atomic import check_output_file
from transmorph.io.errors import PathName, expand_path, require_file
from transmorph.io.images import ImageSource, check_image_suffix, open_image, read_grid, write_image
from transmorph.io.pickles import is_checkpoint
from transmorph.io.suffixes import get_image_suffix
from transmorph.io.transforms import (
    TRANSFORM_FORMATS,
    infer_format_from_path,
    is_planar,
    is_transform_path,
    write_transform,
)
from transmorph.io.transforms.spm import is_spm_deformation
from transmorph.io.transforms.voxel_fields import is_voxel_field_candidate
from transmorph.workflows.apply.source import open_source_image
from transmorph.workflows.convert.submission import is_directory_path, write_submission
from transmorph.workflows.convert.volumes import convert_volumes, find_volume_files
from transmorph.workflows.threads import apply_thread_limit
from transmorph.workflows.transform_chain import MessageCallback, get_input_paths, read_transform_chain, report_residual

if TYPE_CHECKING:  # The model converters import every network, so they are imported only where they are used.
    from torch import nn

    from transmorph.workflows.convert.weights import ConversionSettings


@apply_thread_limit
def convert(
    source: PathName,
    out: PathName,
    *,
    inverse: bool = False,
    format: str | None = None,
    input_format: str | None = None,
    fixed: ImageSource = None,
    moving: ImageSource = None,
    series: str | int | None = None,
    pairs: PathName | None = None,
    settings: "ConversionSettings | None" = None,
    network: "nn.Module | str | None" = None,
    threads: int | None = None,
    overwrite: bool = False,
    tell: MessageCallback = lambda message: None,
) -> Path:
    """Convert an image, a transform, a result directory or a model to the format that the suffix of `out` selects.

    For transforms, see docs/reference/transforms.md, and for Learn2Reg submissions, docs/migration/learn2reg.md. The
    TransMorph authors' `.pkl` volumes become images, and their checkpoints become models:
    docs/migration/original-transmorph.md. A model can be exported to an `.onnx` file: docs/concepts/networks.md.
    The `.ckpt` of a training run becomes a model.

    Args:
        source: the input file or directory.
        out: the output file, or a directory for `.pkl` volumes and for a Learn2Reg submission.
        inverse: write the inverse of the transform.
        format: the transform format of whichever path has an ambiguous suffix, or `jacobian` for the Jacobian
            determinant.
        input_format: the transform format of `source`, if both suffixes are ambiguous.
        fixed: the fixed image of the registration, also with `inverse`. For ONNX, it determines the input shape.
        moving: the moving image of the registration, also with `inverse`.
        series: the number, description or UID of a DICOM series.
        pairs: the case list whose results form a Learn2Reg submission.
        settings: options for a checkpoint or an ONNX export, as a mapping or as `NAME=VALUE` strings.
        network: for the ONNX export or the `.ckpt` of a custom network, its module or class, as in `load_model`.
        threads: the maximum number of CPU threads.
        overwrite: whether an existing output may be replaced.
        tell: called with each informational message.

    Returns:
        The output path.
    """
    if format not in (None, *TRANSFORM_FORMATS, "jacobian"):
        raise InputError(
            f"Unknown format {format!r}. Choose from {', '.join(TRANSFORM_FORMATS)}, jacobian. "
            "An image's format is selected by its suffix."
        )
    if Path(out).name.lower().endswith((".zip", ".tar", ".tar.gz", ".tgz")):
        raise InputError(f"{out}: archives are not written. Name a directory or a file, and archive it afterwards.")
    if Path(out).suffix.lower() == ".onnx":
        if inverse or any(option is not None for option in (format, input_format, moving, series, pairs)):
            raise InputError(
                f"{out}: an ONNX export accepts only --fixed, --network and --set. Omit the other options."
            )
        from transmorph.workflows.convert.onnx_export import convert_onnx

        tell(convert_onnx(source, out, fixed, settings or {}, network, overwrite))
        return expand_path(out)
    has_transform_options = inverse or any(value is not None for value in (format, input_format, fixed, moving, pairs))
    if expand_path(source).suffix.lower() == ".ckpt":
        if has_transform_options or series is not None or settings:
            raise InputError(f"{source}: a training checkpoint accepts only --network. Omit the other options.")
        from transmorph.workflows.convert.weights import convert_training_checkpoint

        convert_training_checkpoint(require_file(source), out, network, overwrite)
        return expand_path(out)
    if network is not None:
        raise InputError(f"{out}: network applies only to an ONNX export or a .ckpt file. Omit it.")
    is_weights = is_checkpoint(expand_path(source)) or Path(out).suffix.lower() == ".safetensors"
    if settings and not is_weights:
        raise InputError(f"{source}: settings apply only to a checkpoint, which this is not. Omit them.")
    if is_weights or _contains_volumes(expand_path(source), out):
        if has_transform_options or series is not None:
            raise InputError(f"{source}: the authors' files accept no transform or DICOM options. Omit them.")
        if is_weights:
            from transmorph.workflows.convert.weights import convert_weights

            tell(convert_weights(require_file(source), out, settings or {}, overwrite))
        else:
            convert_volumes(require_file(source), out, overwrite)
        return expand_path(out)
    if format == "learn2reg" and is_directory_path(out):
        if inverse:
            raise InputError(f"{out}: an inverse cannot be written to a submission directory. Name a .nii.gz file.")
        tell(f"Displacements: {write_submission((source, fixed, moving), out, pairs, input_format, overwrite)}")
        return expand_path(out)
    if pairs is not None:
        raise InputError("--pairs requires an output directory and --format learn2reg. Give both, or omit --pairs.")
    path = require_file(source)
    if path.is_dir() and not (path / "transform.h5").exists() and any(path.glob("*/transform.h5")):
        raise InputError(
            f"{source}: this directory contains the results of a case list. "
            "Name one case's directory, or for a Learn2Reg submission give an output directory and --format learn2reg."
        )
    check_output_file(out, overwrite, get_input_paths(source, fixed, moving))
    if not (has_transform_options or is_transform_path(path) or is_transform_path(out) or _is_displacement_field(path)):
        check_image_suffix(out)
        source_image = open_source_image(source, series)
        source_image.write_mapped_image(lambda image: image, source_image.image.grid, out)
        return expand_path(out)

    if input_format is None:
        input_format, format = _resolve_formats(path, out, format)
    fixed, moving = (None if image is None else read_grid(image) for image in (fixed, moving))
    chain = read_transform_chain(source, fixed, moving, input_format)
    source_grid, target_grid = moving or chain.source_grid, fixed or chain.target_grid
    if inverse:
        chain, source_grid, target_grid = chain.to_reversed(), target_grid, source_grid
    transform = chain.to_transform()
    grid = target_grid or (transform.grid if isinstance(transform, DisplacementFieldTransform) else None)
    if grid is None and get_image_suffix(Path(out)):
        role = "moving" if inverse else "fixed"
        raise InputError(f"{out}: this needs the {role} image's grid, which {source} does not record. Give --{role}.")
    if format == "jacobian":
        check_image_suffix(out)
        assert grid is not None
        write_image(compute_jacobian_map(transform, grid), out)
    else:
        write_transform(transform, out, target_grid, source_grid, format, is_planar(path))
    report_residual(transform.residual, tell)
    return expand_path(out)


def _contains_volumes(source: Path, out: PathName) -> bool:
    """Test for pickled volumes. Those in a result, or in a directory converted to one image (DICOM), are ignored."""
    if source.is_dir():
        contains_results = is_transform_path(source) or any(source.glob("*/transform.h5"))
        if contains_results or not is_directory_path(out):
            return False
    return bool(find_volume_files(source))


def _is_displacement_field(path: Path) -> bool:
    if not get_image_suffix(path):
        return False
    image = open_image(path)
    is_planar_field = image.channel_count == image.grid.ndim == 2
    has_vectors = image.vector_space is not None or is_spm_deformation(path)
    return has_vectors and (is_planar_field or image.channel_count == 3)


def _resolve_formats(source: Path, out: PathName, format: str | None) -> tuple[str | None, str | None]:
    """Return the input and the output format. `format` applies to the input if only its suffix is ambiguous."""
    if format == "itk" and get_image_suffix(source):  # The user asserts that an unmarked field is ITK's.
        return format, None
    if format == "learn2reg":
        return (format, None) if is_voxel_field_candidate(source) else (None, format)
    applies_to_input = infer_format_from_path(source) is None and infer_format_from_path(out) not in (None, format)
    return (format, None) if format == "elastix" or (applies_to_input and format != "jacobian") else (None, format)
