"""The `segment` command and `tm.segment`: option validation and dispatch to a segmentation method."""

import math
import re
import warnings
from collections.abc import Callable, Sequence
from numbers import Real
from os import PathLike
from typing import Any

import numpy as np

from transmorph.errors import InputError, InputWarning
from transmorph.geometry.image import Image
from transmorph.io.errors import PathName, prefix_errors
from transmorph.io.images import ImageSource, load_image, open_image
from transmorph.segmentation.background import replace_padding
from transmorph.segmentation.binarization import binarize_image
from transmorph.segmentation.box import segment_box
from transmorph.segmentation.foreground import fill_cavities
from transmorph.segmentation.input import SegmentationInput, convert_to_image, validate_grid
from transmorph.segmentation.morphology import has_dominant_component
from transmorph.segmentation.objects import segment_objects
from transmorph.segmentation.region_properties import measure_objects
from transmorph.segmentation.seeds import validate_seeds
from transmorph.segmentation.strokes import StrokeSegmenter
from transmorph.workflows.segment.annotations import parse_box, read_seeds
from transmorph.workflows.segment.result import SegmentationResult, resolve_output_paths
from transmorph.workflows.threads import apply_thread_limit
from transmorph.workflows.transform_chain import get_input_paths

_METHOD_OPTIONS = {
    "mean-shift": ("spatial_radius", "range_radius", "fill", "invert"),
    "strokes": ("seeds", "interactive"),
    "box": ("box",),
    "objects": ("min_size", "max_size"),
}
_MAX_SPATIAL_RADIUS = {2: 50, 3: 10}  # In units of the minimum spacing. Run time grows with the window's volume.


@apply_thread_limit
def segment(
    image: ImageSource,
    out: PathName | None = None,
    *,
    method: str | None = None,
    seeds: ImageSource = None,
    interactive: bool = False,
    box: str | Sequence[float] | None = None,
    spatial_radius: float | None = None,
    range_radius: float | None = None,
    fill: bool | None = None,
    invert: bool = False,
    min_size: float | None = None,
    max_size: float | None = None,
    series: str | int | None = None,
    threads: int | None = None,
    overwrite: bool = False,
    tell: Callable[[str], None] = lambda message: None,
) -> SegmentationResult:
    """Compute a foreground mask or a label map of the objects in an image; see docs/guides/segment.md.

    Args:
        image: a path or an image that `read_image` accepts.
        out: the label file to write, if any.
        method: "mean-shift", "strokes", "box" or "objects". The default is a graph cut if `seeds`, `interactive` or
            `box` is set, and otherwise "mean-shift".
        seeds: strokes: 1 or green on the object, 2 or red on the background.
        interactive: whether to open the stroke editor.
        box: the voxel indices x0,y0,x1,y1 or x0,y0,z0,x1,y1,z1 around the object.
        spatial_radius: the mean-shift radius in mm, or pixels for a raster image; by default 2 or 3 voxels.
        range_radius: the mean-shift radius as a fraction of the intensity range; by default set from the noise level.
        fill: whether to fill the cavities of a mean-shift mask; by default only in a volume of one body.
        invert: whether to swap the foreground and background of a mean-shift mask.
        min_size: the minimum area or volume of an object, in mm², mm³ or pixels.
        max_size: the maximum area or volume of an object.
        series: the series to read if `image` is a DICOM directory.
        threads: the maximum number of CPU threads.
        overwrite: whether existing output files may be replaced.
        tell: a callback that receives each progress message.

    Returns:
        The labels, and any seeds or object measurements.
    """
    method = _resolve_method(method, locals())
    input_paths = tuple(get_input_paths(image, seeds))
    if not isinstance(image, Image):
        lazy_image, name = open_image(image, series), str(image) if isinstance(image, str | PathLike) else "image"
        validate_grid(lazy_image.grid, name)
        image = load_image(lazy_image, name)
    if out is not None:
        resolve_output_paths(
            out, image.grid, overwrite, input_paths, include_table=method == "objects", include_seeds=interactive
        )
    normalized, seed_map, region = SegmentationInput.from_image(image), None, None
    if method == "mean-shift":
        labels = _segment_mean_shift(replace_padding(normalized), spatial_radius, range_radius, fill, invert, tell)
    elif method == "objects":
        voxel_volume = float(normalized.grid.spacing[normalized.grid.axes].prod())
        labels = segment_objects(normalized, min_size and min_size / voxel_volume, max_size and max_size / voxel_volume)
    elif box is not None:
        labels = segment_box(normalized, region := parse_box(box, image, tell))
    else:
        labels, seed_map = _segment_strokes(normalized, image, seeds, interactive, tell)
    if not labels.any():
        qualifier = " between --min-size and --max-size" if min_size or max_size else ""
        message = f"{image.name}: no object{qualifier} was detected; the result is empty."
        warnings.warn(message, InputWarning, stacklevel=2)
    label_image = convert_to_image(labels, image, f"the segmentation of {image.name}")
    seed_image = None if seed_map is None else convert_to_image(seed_map, image, "the seeds")
    objects = measure_objects(label_image, image) if method == "objects" else []
    result = SegmentationResult(image, label_image, method, objects, seed_image, region, input_paths, interactive)
    if method == "objects":
        tell(f"{len(objects)} object{'s' * (len(objects) != 1)}")
    else:
        tell(f"The mask has {np.count_nonzero(labels):,} voxels, {labels.mean():.1%} of the image")
    if out is not None:
        tell(f"Written to {', '.join(map(str, result.save(out, overwrite)))}")
    return result


def _resolve_method(method: str | None, options: dict[str, Any]) -> str:
    """Return the method that `method` and `options` select, and reject any option that it would ignore."""
    used_options = {
        name: option_method
        for option_method, names in _METHOD_OPTIONS.items()
        for name in names
        if options[name] is not None and (options[name] is not False or name == "fill")
    }
    cut_method = next((name for name in ("strokes", "box") if name in used_options.values()), None)
    method = (cut_method or "mean-shift") if method is None else str(method)
    method_key = re.sub(r"[-_ ]", "", method.lower())
    if method_key in ("graphcut", "grabcut") and not cut_method:
        raise InputError("A graph cut needs --seeds, --interactive or --box. --method objects needs none of them.")
    aliases = {"meanshift": "mean-shift", "graphcut": cut_method, "grabcut": cut_method}
    method = method_key if method_key in _METHOD_OPTIONS else aliases.get(method_key) or method
    if method == "objects" and "box" in used_options:  # A box is a user-supplied object candidate.
        method = "box"
    if method not in _METHOD_OPTIONS:
        raise InputError(f"Unknown method {method!r}. Choose from {', '.join(_METHOD_OPTIONS)}.")
    for name, option_method in used_options.items():
        flag, value = "--" + name.replace("_", "-"), options[name]
        if {option_method, method} == {"strokes", "box"} and method in used_options.values():
            raise InputError("Strokes and --box cannot be combined. Draw background strokes instead of the box.")
        if option_method == "objects" and method == "mean-shift":
            raise InputError(f"{flag} requires --method objects. Add that, or omit {flag}.")
        if option_method != method:
            raise InputError(f"{flag} requires --method {option_method}, not {method}. Omit one of the two.")
        if name.endswith(("radius", "size")) and not (isinstance(value, Real) and 0 < float(value) < math.inf):
            raise InputError(f"{flag} must be a positive number, not {value!r}.")
    if method in ("strokes", "box") and not used_options:
        raise InputError(f"--method {method} needs {' or '.join('--' + name for name in _METHOD_OPTIONS[method])}.")
    if "min_size" in used_options and "max_size" in used_options and options["min_size"] > options["max_size"]:
        raise InputError(f"--min-size {options['min_size']} exceeds --max-size {options['max_size']}. Swap them.")
    return method


def _segment_mean_shift(
    image: SegmentationInput,
    spatial_radius: float | None,
    range_radius: float | None,
    fill: bool | None,
    invert: bool,
    on_message: Callable[[str], None],
) -> np.ndarray:
    spacing, max_radius = image.grid.min_spacing, _MAX_SPATIAL_RADIUS[image.grid.ndim]
    if spatial_radius is not None and not 1 <= round(spatial_radius / spacing, 3) <= max_radius:
        raise InputError(
            f"--spatial-radius must be 1 to {max_radius} voxels ({spacing:.4g} to {max_radius * spacing:.4g} mm), "
            f"not {spatial_radius:g}."
        )
    if range_radius is not None and range_radius > 1:
        raise InputError(
            f"--range-radius must be a fraction of the intensity range, such as 0.1, not {range_radius:g}."
        )
    mask, entropies = binarize_image(image, spatial_radius and round(spatial_radius / spacing, 3), range_radius)
    on_message(f"Mean shift: {len(entropies) - 1} passes, to an entropy of {entropies[-1]:.2f} bits")
    if fill or (fill is None and image.grid.ndim == 3 and has_dominant_component(mask)):
        on_message("Cavities filled" + ("" if fill else "; --no-fill keeps them"))
        mask = fill_cavities(image, mask)
    return ~mask if invert else mask


def _segment_strokes(
    normalized: SegmentationInput,
    image: Image,
    source: ImageSource,
    interactive: bool,
    on_message: Callable[[str], None],
) -> tuple[np.ndarray, np.ndarray]:
    seeds = np.zeros(normalized.shape, np.uint8) if source is None else read_seeds(source, image, on_message)
    if interactive:
        from transmorph.report.stroke_editor import run_stroke_editor

        return run_stroke_editor(image, normalized, seeds)
    with prefix_errors(source if isinstance(source, str | PathLike) else "the seeds"):
        validate_seeds(seeds)
    return StrokeSegmenter(normalized).compute_mask(seeds), seeds
