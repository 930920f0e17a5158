"""The `fuse` command and `tm.fuse`: read, align, window and fuse an anatomical and a functional image."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from transmorph.errors import InputError, InputWarning
from transmorph.evaluation.fusion import compute_fusion_metrics
from transmorph.fusion import display
from transmorph.fusion.rules import fuse_overlay, fuse_slices, get_fusion_rule, get_slice_view
from transmorph.geometry.image import Image
from transmorph.geometry.resample import Resampler
from transmorph.geometry.transform import Affine, Transform
from transmorph.io.atomic import check_output_file, write_file_atomically
from transmorph.io.coordinates import RasterGrid
from transmorph.io.errors import PathName, expand_path
from transmorph.io.images import ImageSource, check_image_suffix, read_image, write_image
from transmorph.preprocessing.hounsfield import is_ct
from transmorph.report.previews.fusion import ColourBar, render_fusion_preview
from transmorph.report.previews.layout import get_preview_path
from transmorph.workflows.raster_formats import check_output_format, has_placeholder_geometry
from transmorph.workflows.threads import apply_thread_limit
from transmorph.workflows.transform_chain import get_input_paths

_DEFAULT_COLOUR_MAP = "inferno"  # Its hue varies throughout, so uptake is visible where the anatomy sets the luma.
_FOREGROUND_LEVEL = 25  # In 8-bit levels.
_MIN_OVERLAP_FRACTION = 0.2  # Of the functional foreground, within the anatomical foreground.
_DITHER_FRACTION = 1e-4  # Of the intensity range.
_MAX_ROTATION_DEGREES = 45  # A circular slice matches at any angle, so a larger rotation on one grid is spurious.


@dataclass(frozen=True)
class FusionResult:
    """The result of `fuse`.

    Attributes:
        image: the fused 8-bit grey or RGB image, on the anatomical grid.
        scores: the fusion metrics by name.
        window: the functional values at the two ends of the colour map; None for an RGB input.
        transform: with `register`, the map from the anatomical world to the functional world.
        anatomical: the 8-bit anatomical input of the fusion rule.
        functional: the 8-bit functional input of the fusion rule, on the anatomical grid.
        colour_bar: the preview's legend, if a colour map was applied.
        input_paths: the files that `save` must not overwrite.
    """

    image: Image
    scores: dict[str, float]
    window: display.DisplayWindow | None
    transform: Transform | None
    anatomical: Image = field(repr=False)
    functional: Image = field(repr=False)
    colour_bar: ColourBar | None = field(repr=False)
    input_paths: Sequence[PathName] = field(repr=False)

    def render_preview(self) -> bytes:
        """Return a PNG of the two inputs and the fused image."""
        return render_fusion_preview(self.anatomical, self.functional, self.image, self.colour_bar)

    def save(self, path: PathName, overwrite: bool = False) -> list[Path]:
        """Write the fused image, and its preview in the same directory.

        Args:
            path: the image file.
            overwrite: whether existing files may be replaced.

        Returns:
            The paths of the image and the preview.
        """
        _check_output_paths(path, overwrite, self.input_paths)
        check_output_format(path, self.image.grid)
        with write_file_atomically(get_preview_path(path)) as temporary_path:
            temporary_path.write_bytes(self.render_preview())
            write_image(self.image, path)
        return [expand_path(path), get_preview_path(path)]


@apply_thread_limit
def fuse(
    anatomical: ImageSource,
    functional: ImageSource,
    out: PathName | None = None,
    *,
    rule: str = "edges",
    register: bool = False,
    colour_map: str | None = "auto",
    window: str | Sequence[float] | None = None,
    anatomical_window: str | Sequence[float] | None = None,
    anatomical_series: str | int | None = None,
    functional_series: str | int | None = None,
    threads: int | None = None,
    overwrite: bool = False,
) -> FusionResult:
    """Fuse an anatomical and a functional image into one 8-bit image; see docs/guides/fuse.md.

    Args:
        anatomical: MRI or CT, as a path or an image that `read_image` accepts. It defines the output grid.
        functional: PET, SPECT or CT, scalar or RGB.
        out: the image file to write, if any.
        rule: "edges" (gradient domain), "overlay" (alpha blending) or "paper" (shearlets).
        register: whether to align `functional` rigidly first.
        colour_map: for a scalar `functional`: "auto", "grey" or a matplotlib name.
        window: the functional values (low, high) at the two ends of the colour map.
        anatomical_window: the anatomical values (low, high) for black and white.
        anatomical_series: the series to read if `anatomical` is a DICOM directory.
        functional_series: the series to read if `functional` is a DICOM directory.
        threads: the maximum number of CPU threads.
        overwrite: whether existing output files may be replaced.

    Returns:
        The fused image, its metrics and any transform.
    """
    colour_map = "auto" if colour_map is None else str(colour_map)
    fusion_rule, is_auto_map = get_fusion_rule(rule), colour_map.lower() == "auto"
    table = None if is_auto_map else display.create_colour_table(colour_map)
    window, anatomical_window = display.parse_window(window), display.parse_window(anatomical_window)
    input_paths = get_input_paths(anatomical, functional)
    if out is not None:
        _check_output_paths(out, overwrite, input_paths)
    anatomical = _read_input(anatomical, "anatomical", anatomical_series)
    functional = _read_input(functional, "functional", functional_series)
    _check_colour_inputs(anatomical, functional, has_display_options=window is not None or not is_auto_map)
    if out is not None:
        check_output_format(out, anatomical.grid)

    anatomical_window = anatomical_window or display.get_native_window(anatomical)
    anatomical_window = anatomical_window or display.estimate_window(anatomical)
    window = window or display.get_native_window(functional) or display.estimate_window(functional, from_zero=True)
    if is_auto_map and not functional.colour:
        is_grey = fusion_rule is not fuse_overlay and (isinstance(functional.grid, RasterGrid) or is_ct(functional))
        table = None if is_grey else display.create_colour_table(_DEFAULT_COLOUR_MAP)

    functional = _assign_raster_geometry(functional, anatomical, register)
    transform = _estimate_rigid_transform(anatomical, functional) if register else None
    anatomy = display.convert_to_grey(display.apply_window(anatomical, anatomical_window))
    uptake = display.apply_window(_resample_functional(anatomical, functional, transform), window)
    _warn_if_invisible((anatomy, uptake), (anatomical, functional), (anatomical_window, window))
    uptake = uptake if table is None else display.apply_colour_table(uptake, table)
    fused = fuse_slices(anatomy, uptake, fusion_rule)
    scores = compute_fusion_metrics(
        *(get_slice_view(display.convert_to_grey(image))[:, 0].numpy() for image in (fused, anatomy, uptake))
    )
    colour_bar = None if table is None else ColourBar(table, window, is_blended=fusion_rule is fuse_overlay)
    applied_window = None if functional.colour else window
    result = FusionResult(fused, scores, applied_window, transform, anatomy, uptake, colour_bar, input_paths)
    if out is not None:
        result.save(out, overwrite)
    return result


def compute_rigid_motion(transform: Transform, image: Image) -> tuple[float, float]:
    """Measure the magnitude of a rigid transform.

    Args:
        transform: a rigid transform.
        image: the image at whose centre the translation is measured.

    Returns:
        The translation in mm and the rotation angle in degrees.
    """
    centre, cosine = image.grid.centre, (transform.linear_part().trace() - 1) / 2
    translation = np.linalg.norm(transform.map_points(centre) - centre)
    return float(translation), float(np.degrees(np.arccos(cosine.clip(-1, 1))))


def _check_output_paths(output_path: PathName, overwrite: bool, input_paths: Sequence[PathName]) -> None:
    check_image_suffix(output_path)
    for path in (output_path, get_preview_path(output_path)):
        check_output_file(path, overwrite, input_paths)


def _read_input(source: ImageSource, role: str, series: str | int | None) -> Image:
    """Read an image as one channel, or as RGB if it has three colour channels that differ."""
    image = read_image(source, series).to(torch.device("cpu"))
    data, name = image.data.detach(), f"the {role} image" if image.name == "image" else image.name
    if image.grid.ndim < 2:
        raise InputError(f"{name}: shape {image.grid.shape} is a single row of voxels. Pass a slice or a volume.")
    # Arrays and MGZ files have no RGB flag.
    is_colour = image.colour or (image.time_step is None and data.dtype == torch.uint8 and len(data) == 3)
    if is_colour and torch.equal(data[0], data[1]) and torch.equal(data[0], data[2]):
        data, is_colour = data[:1], False
    elif not is_colour and len(data) > 1:
        warnings.warn(f"{name}: a series of {len(data)} volumes; their mean is fused.", InputWarning, stacklevel=2)
        data = data.float().nanmean(0, keepdim=True)
    if data.is_floating_point() and not data.isfinite().any():
        raise InputError(f"{name}: the image has no finite value. Check the step that produced it.")
    return Image(data, image.grid, name, colour=is_colour)


def _check_colour_inputs(anatomical: Image, functional: Image, has_display_options: bool) -> None:
    if functional.colour and has_display_options:
        raise InputError(
            f"{functional.name}: the image is already RGB, so --window and --colour-map do not apply. "
            "Omit them, or pass the scalar image."
        )
    if anatomical.colour:
        message = f"{anatomical.name}: only the luma of the anatomical image is used."
        warnings.warn(f"{message} To keep its colours, pass it as the second image.", InputWarning, stacklevel=3)


def _assign_raster_geometry(functional: Image, anatomical: Image, register: bool) -> Image:
    """If an image lacks world coordinates, assume that images of equal aspect ratio have the same field of view."""
    grid, reference_grid = functional.grid, anatomical.grid
    if grid.matches(reference_grid) or not (_is_raster(functional) or _is_raster(anatomical)):
        return functional
    if grid.ndim != reference_grid.ndim and (isinstance(grid, RasterGrid) or isinstance(reference_grid, RasterGrid)):
        raster, volume = (functional, anatomical) if grid.ndim == 2 else (anatomical, functional)
        raise InputError(
            f"{raster.name}: a 2-D raster image has no position in {volume.name}. Pass two slices or two volumes."
        )
    shapes = " and ".join("x".join(str(item.shape[axis]) for axis in item.axes) for item in (grid, reference_grid))
    ratios = np.divide(grid.shape, reference_grid.shape)
    # Two stacks may have the same page count and different page sizes.
    if np.abs(ratios[: 2 if ratios[2] == 1 else 3] / ratios[0] - 1).max() < 0.01:
        message = f"{functional.name}: assuming the same field of view as {anatomical.name} ({shapes} pixels)."
        warnings.warn(message, InputWarning, stacklevel=2)
        return replace(functional, grid=reference_grid.resized(grid.shape))
    if not register:
        raise InputError(
            f"{functional.name} and {anatomical.name} differ in shape ({shapes}), and a raster image has no position. "
            "Crop them to the same field of view, or use --register if their pixel sizes are equal."
        )
    return functional


def _is_raster(image: Image) -> bool:
    # Only the suffix distinguishes a TIFF stack from a scan with 1 mm voxels at ITK's origin.
    is_tiff_stack = has_placeholder_geometry(image.grid) and image.name.lower().endswith((".tif", ".tiff"))
    return is_tiff_stack or isinstance(image.grid, RasterGrid)


def _estimate_rigid_transform(anatomical: Image, functional: Image) -> Transform:
    """Register by mutual information, since the functional image has few of the anatomical edges."""
    from transmorph.workflows.register.workflow import register

    low, high = functional.intensity_statistics[0][:2]
    if low < high and not is_ct(functional):
        # Dither keeps zero uptake from being masked as padding. The body outline is the most reliable feature.
        noise = torch.rand(functional.grid.shape, generator=torch.Generator().manual_seed(0))
        functional = replace(functional, data=functional.data + _DITHER_FRACTION * (high - low) * noise)
    transform = register(anatomical, functional, stages="rigid", metric="mi").transform
    is_same_plane = anatomical.grid.ndim == 2 and anatomical.grid.matches(functional.grid)
    if is_same_plane and compute_rigid_motion(transform, anatomical)[1] > _MAX_ROTATION_DEGREES:
        return register(anatomical, functional, stages="rigid", metric="mi", initial=Affine()).transform
    return transform


def _resample_functional(anatomical: Image, functional: Image, transform: Transform | None) -> Image:
    """Resample onto the anatomical grid, with zero uptake outside the functional field of view."""
    if transform is None and functional.grid.matches(anatomical.grid):
        return replace(functional, grid=anatomical.grid)
    fill_value = 0.0 if functional.colour else min(functional.intensity_statistics[0].low, 0.0)
    resampler = Resampler(functional.grid, anatomical.grid, transform, fill_value=fill_value, antialias=True)
    if resampler.is_disjoint():
        raise InputError(
            f"{functional.name}: the image does not overlap {anatomical.name}. Align the two with --register, "
            "or check that they show the same subject."
        )
    return resampler(functional)


def _warn_if_invisible(
    windowed_images: Sequence[Image], sources: Sequence[Image], windows: Sequence[display.DisplayWindow]
) -> None:
    """Warn if a window maps a whole image to black, or if the two foregrounds barely overlap."""
    for windowed, source, (low, high) in zip(windowed_images, sources, windows, strict=True):
        if not windowed.data.any() and bool((source.data != 0).any()):
            message = f"{source.name}: every voxel is black in the window {low:g} to {high:g}."
            low, high = source.intensity_statistics[0][:2]
            warnings.warn(f"{message} Its intensity range is {low:g} to {high:g}.", InputWarning, stacklevel=3)
            return
    anatomical, functional = sources
    # CT is exempt, because its lungs are as black as the surrounding air.
    if not anatomical.grid.matches(functional.grid) and not is_ct(anatomical):
        anatomy_mask, uptake_mask = (image.data.amax(0) > _FOREGROUND_LEVEL for image in windowed_images)
        if (uptake_mask & anatomy_mask).count_nonzero() < _MIN_OVERLAP_FRACTION * uptake_mask.count_nonzero():
            message = f"{functional.name}: most of the signal lies outside the foreground of {anatomical.name}."
            warnings.warn(f"{message} If the two are not aligned, use --register.", InputWarning, stacklevel=3)
