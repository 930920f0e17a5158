"""The result of `segment`, and its output files."""

import csv
import io
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from transmorph.geometry.grid import Grid
from transmorph.geometry.image import Image
from transmorph.io.atomic import check_output_file, write_file_atomically
from transmorph.io.errors import PathName, expand_path
from transmorph.io.images import check_image_suffix, write_image
from transmorph.io.suffixes import get_image_stem
from transmorph.io.tables import encode_csv
from transmorph.report.previews.layout import get_preview_path
from transmorph.report.previews.segmentation import write_segmentation_preview
from transmorph.segmentation.input import RegionSlices
from transmorph.segmentation.region_properties import get_object_columns
from transmorph.workflows.raster_formats import check_output_format, is_raster_path


@dataclass(frozen=True)
class SegmentationResult:
    """The result of `segment`.

    Attributes:
        image: the input image.
        labels: on the grid of `image`: 0 for background, and 1 or the object's label elsewhere.
        method: "mean-shift", "strokes", "box" or "objects".
        objects: for the method "objects", one row of measurements per object.
        seeds: the parsed seeds: 1 for object and 2 for background.
        box: the parsed box, in memory order.
        input_paths: the files that `save` must not overwrite.
        has_interactive_seeds: whether the seeds were drawn in the editor, so that `save` must write them.
    """

    image: Image
    labels: Image
    method: str
    objects: list[dict[str, float]] = field(default_factory=list)
    seeds: Image | None = None
    box: RegionSlices | None = None
    input_paths: tuple[Path, ...] = ()
    has_interactive_seeds: bool = False

    @property
    def mask(self) -> Image:
        """The uint8 mask of the non-zero labels."""
        return Image((self.labels.data != 0).byte(), self.labels.grid, self.labels.name)

    def save(self, out: PathName, overwrite: bool = False) -> list[Path]:
        """Write the labels and, in the same directory, a preview and any object table or interactive seeds.

        Args:
            out: the label file.
            overwrite: whether existing files may be replaced.

        Returns:
            The written paths.
        """
        has_objects = self.method == "objects"
        paths = resolve_output_paths(
            out, self.image.grid, overwrite, self.input_paths, has_objects, self.has_interactive_seeds
        )
        labels = self.labels
        if not has_objects and is_raster_path(out):  # Image viewers display the value 1 as black.
            labels = Image(labels.data * 255, labels.grid)
        with ExitStack() as stack:
            temp_paths = {role: stack.enter_context(write_file_atomically(path)) for role, path in paths.items()}
            write_image(labels, temp_paths["labels"])
            write_segmentation_preview(temp_paths["preview"], self.image, self.labels, self.seeds, self.box)
            if has_objects:
                text = io.StringIO()
                writer = csv.DictWriter(text, get_object_columns(self.image))
                writer.writeheader()
                writer.writerows(self.objects)
                temp_paths["table"].write_bytes(encode_csv(text.getvalue()))
            if self.has_interactive_seeds and self.seeds is not None:
                write_image(self.seeds, temp_paths["seeds"])
        return list(paths.values())


def resolve_output_paths(
    output_path: PathName,
    grid: Grid,
    overwrite: bool,
    input_paths: Sequence[Path],
    include_table: bool,
    include_seeds: bool,
) -> dict[str, Path]:
    """Derive the output paths, and raise `InputError` if one cannot be written.

    Args:
        output_path: the label file.
        grid: the grid that its format must be able to store.
        overwrite: whether existing files may be replaced.
        input_paths: the files that must never be replaced.
        include_table: whether an object table is written.
        include_seeds: whether the seeds are written.

    Returns:
        The paths by role: "labels", "preview", and optionally "table" and "seeds".
    """
    output_path = expand_path(output_path)
    suffix, stem = check_image_suffix(output_path), get_image_stem(output_path)
    check_output_format(output_path, grid)
    paths = {"labels": output_path, "preview": get_preview_path(output_path)}
    if include_table:
        paths["table"] = output_path.with_name(f"{stem}.csv")
    if include_seeds:
        paths["seeds"] = output_path.with_name(f"{stem}_seeds{suffix}")
        # The seeds of an earlier run may be an input of this one, and must not be overwritten.
        while paths["seeds"].exists() and any(paths["seeds"].samefile(path) for path in input_paths if path.exists()):
            paths["seeds"] = output_path.with_name(f"{get_image_stem(paths['seeds'])}_more{suffix}")
    for path in paths.values():
        check_output_file(path, overwrite, input_paths)
    return paths
