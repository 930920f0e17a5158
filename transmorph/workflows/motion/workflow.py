"""Motion correction of a time series."""

import re
import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral

import numpy as np
import torch

from transmorph.errors import InputError, InputWarning
from transmorph.geometry.grid import Grid
from transmorph.geometry.image import Image
from transmorph.geometry.resample import INTERPOLATIONS
from transmorph.geometry.transform import Transform
from transmorph.io.atomic import check_output_directory, write_directory_atomically
from transmorph.io.errors import PathName
from transmorph.io.gradient_tables import find_gradient_files, read_gradient_table
from transmorph.io.images import FrameStream, ImageSource, open_image, read_image, stream_frames
from transmorph.io.transforms.series import FrameTransforms, write_frame_transforms
from transmorph.io.versions import RESULT_VERSION
from transmorph.losses import Similarity
from transmorph.preprocessing.channels import average_channels
from transmorph.registration.config import RegistrationConfig
from transmorph.registration.runner import ProgressCallback
from transmorph.runtime.device import select_device
from transmorph.runtime.threads import limit_threads
from transmorph.stage import Stage
from transmorph.timeseries.alignment import TimeSeriesAligner
from transmorph.workflows.motion.parameters import compute_motion_table, rotate_bvecs
from transmorph.workflows.motion.result import OUTPUT_FILENAMES, MotionCorrectionResult
from transmorph.workflows.transform_chain import get_input_paths

_MAX_FRAME_COUNT = 50_000


def motion(
    source: ImageSource,
    out: PathName | None = None,
    *,
    reference: int | ImageSource = None,
    mask: ImageSource = None,
    stages: str | Sequence[str | Stage] = "rigid",
    metric: str | Similarity | None = None,
    quality: str = "default",
    smoothness: float = 1.0,
    interpolation: str = "linear",
    series: str | int | None = None,
    overwrite: bool = False,
    device: str | torch.device = "auto",
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> MotionCorrectionResult:
    """Align every frame of a time series to a reference; see docs/guides/motion.md.

    Args:
        source: the series, as a path or an image that `read_image` accepts.
        out: the output directory.
        reference: a zero-based frame index or an image. By default it is built from the series.
        mask: restricts the alignment to its non-zero voxels in the reference.
        stages: the registration stages, as for `register`.
        metric: the similarity metric, as for `register`.
        quality: the speed and accuracy preset, as for `register`.
        smoothness: the regularization strength of a deformable stage.
        interpolation: the interpolation of the corrected series.
        series: the series to read, if `source` is a DICOM directory.
        overwrite: whether to replace an existing `out`.
        device: the device to register on.
        threads: the maximum number of CPU threads.
        progress: called with a task label and its completed fraction.

    Returns:
        The transforms, the motion parameters and the corrected series.
    """
    start_time = time.perf_counter()
    config = RegistrationConfig(stages, metric=metric, quality=quality, smoothness=smoothness)
    built_stages, torch_device = config.build_stages(), select_device(device)
    if not built_stages:
        raise InputError("The list of stages is empty. Pass rigid, or rigid,dense.")
    if interpolation not in (choices := INTERPOLATIONS[:3]):
        raise InputError(f"Unknown interpolation {interpolation!r}. Choose from {', '.join(choices)}.")
    if isinstance(reference, Integral) or (isinstance(reference, str) and re.fullmatch(r"\s*-?\d+\s*", reference)):
        reference = int(reference)
    progress = progress or (lambda stage, fraction: None)
    file = next(iter(get_input_paths(source)), None)
    input_paths = get_input_paths(source, reference, mask, file and find_gradient_files(file))
    if out is not None:
        check_output_directory(out, overwrite, input_paths, OUTPUT_FILENAMES)

    with limit_threads(threads):
        mask = None if mask is None else read_image(mask)
        if not isinstance(reference, int | None):
            reference = average_channels(read_image(reference))
        frames, time_step = _read_series(source, series, reference if isinstance(reference, int) else 0)
        gradients = read_gradient_table(file, len(frames)) if file else None
        grid = frames[0].grid
        aligner = TimeSeriesAligner(frames, built_stages, reference, mask, torch_device, progress)
        unmeasured = np.flatnonzero(~aligner.is_measured).tolist()
        if unmeasured:
            listing = ", ".join(map(str, unmeasured[:12])) + (", ..." if len(unmeasured) > 12 else "")
            message = f"{frames[0].name}: {len(unmeasured)} of {len(frames)} frames have too little signal to align"
            message += f" ({listing}). Each uses the transform of a neighbouring frame."
            warnings.warn(message, InputWarning, stacklevel=2)

        def create_result(transforms: Sequence[Transform] | FrameTransforms) -> MotionCorrectionResult:
            table = compute_motion_table(transforms, aligner.reference, mask, grid)
            table["measured"] = aligner.is_measured.astype(float)
            displacements = table["framewise_displacement"][1:]
            settings = {"stages": [stage.name for stage in built_stages], **config.get_settings()}
            metrics = {
                "format_version": RESULT_VERSION,
                "settings": settings | {"device": str(torch_device), "interpolation": interpolation},
                "frames": len(frames),
                "time_step": time_step,
                "reference_frames": sorted(aligner.reference_indices),
                "unmeasured_frames": unmeasured,
                "framewise_displacement": {"mean": float(displacements.mean()), "max": float(displacements.max())},
                "seconds": time.perf_counter() - start_time,
            }
            stream = FrameStream(grid, len(frames), time_step, lambda: frames)
            rotated = gradients and gradients._replace(
                bvecs=rotate_bvecs(gradients.bvecs, table, grid, aligner.reference.grid)
            )
            return MotionCorrectionResult(transforms, aligner.reference, table, metrics, stream, input_paths, rotated)

        if out is None or aligner.is_linear:
            result = create_result(list(aligner.generate_transforms()))
            if out is not None:
                progress("writing", 1.0)
                result.save(out, overwrite)
            return result
        with write_directory_atomically(out, overwrite, input_paths) as directory:
            # A displacement field is three times the size of a frame, so write each before computing the next.
            write_frame_transforms(aligner.generate_transforms(), directory, aligner.reference.grid, grid)
            result = create_result(FrameTransforms(directory))
            progress("writing", 1.0)
            result.write_derived_files(directory)
        return replace(result, transforms=FrameTransforms(out))


def _read_series(
    source: ImageSource, series: str | int | None, reference_index: int
) -> tuple[list[Image], float | None]:
    """Validate the header, then return the frames in their stored dtype and the time step in seconds."""
    if isinstance(source, Image):
        _check_series(source.name, source.grid, len(source.data), source.colour, reference_index)
        return [Image(data, source.grid, source.name) for data in source.data.detach().split(1)], source.time_step
    lazy_image = open_image(source, series)
    name = next((str(file) for file in get_input_paths(source)), "the series")
    has_components = lazy_image.is_colour or lazy_image.vector_space is not None
    _check_series(name, lazy_image.grid, lazy_image.channel_count, has_components, reference_index)
    return list(stream_frames(lazy_image, name)), lazy_image.time_step


def _check_series(name: str, grid: Grid, frame_count: int, has_components: bool, reference_index: int) -> None:
    if frame_count < 2 or has_components:
        raise InputError(
            f"{name}: this is one {'image of colours or vectors' if has_components else 'volume'}, not a series. "
            "Pass a file with time as its fourth axis, (X, Y, 1, T) in 2-D, or a DICOM directory."
        )
    if grid.ndim < 2:
        raise InputError(f"{name}: frames of shape {grid.shape} are neither 2-D nor 3-D. Pass slices or volumes.")
    if frame_count > _MAX_FRAME_COUNT:
        raise InputError(f"{name}: {frame_count} frames exceed the limit of {_MAX_FRAME_COUNT}. Split the series.")
    if not 0 <= reference_index < frame_count:
        raise InputError(f"{name}: reference={reference_index} is out of range. Choose from 0 to {frame_count - 1}.")
