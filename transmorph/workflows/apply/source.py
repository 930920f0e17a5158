"""An input image or series, to which an operation is applied frame by frame."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from os import PathLike

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid
from transmorph.geometry.image import Image
from transmorph.io.errors import PathName
from transmorph.io.images import (
    FrameStream,
    ImageSource,
    load_image,
    open_image,
    read_image,
    read_labels,
    stream_frames,
    write_frames,
    write_image,
)
from transmorph.preprocessing.label_detection import is_label_map


@dataclass(frozen=True)
class SourceImage:
    """An image in memory, or a series whose frames are streamed.

    Attributes:
        image: the image; for a series, its first frame that is not constant.
        frames: the frames of a series.
    """

    image: Image
    frames: FrameStream | None = None

    def map_image(self, operation: Callable[[Image], Image], grid: Grid) -> Image:
        """Apply an operation to the image or to each frame.

        Args:
            operation: maps an image to one on `grid`.
            grid: the output grid.

        Returns:
            The output, with any frames as its channels.
        """
        if self.frames is None:
            return operation(self.image)
        return stack_frames(self.frames.map(operation, grid), self.image.name)

    def write_mapped_image(self, operation: Callable[[Image], Image], grid: Grid, output_path: PathName) -> None:
        """Write the output of `map_image(operation, grid)` to `output_path`, streaming the frames of a series."""
        if self.frames is None:
            write_image(operation(self.image), output_path, like=self.image)
        else:
            write_frames(self.frames.map(operation, grid), output_path)

    def has_label_values(self) -> bool:
        """Return whether every frame looks like a label map; the few counts of an early PET frame alone would."""
        return is_label_map(self.image) and all(map(is_label_map, self.frames or ()))


def stack_frames(frames: FrameStream, name: str) -> Image:
    """Copy frames into one preallocated image, so that none is held in memory twice.

    Args:
        frames: single-channel frames.
        name: the name of the output.

    Returns:
        An image with one channel per frame.
    """
    for index, frame in enumerate(frames):
        volume = frame.to_packed()[0]
        if not index:
            stack = volume.new_empty(1, frames.frame_count, *volume.shape[2:])
        stack[0, index] = volume[0, 0]
    return replace(Image.from_packed(stack, frames.grid, name), time_step=frames.time_step)


def open_source_image(source: ImageSource, series: str | int | None = None) -> SourceImage:
    """Open an image, treating channels other than colours as the frames of a series.

    Args:
        source: a path or an image that `read_image` accepts.
        series: the series to read from a DICOM directory.

    Returns:
        The image, or its stream of frames.
    """
    if isinstance(source, str | PathLike):
        lazy_image = open_image(source, series)
        if lazy_image.palette_index_loader is not None and is_label_map(indices := read_labels(source)):
            return SourceImage(indices)  # The palette only visualizes the label IDs.
        if lazy_image.channel_count == 1 or lazy_image.is_colour:
            return SourceImage(_reject_all_nan(load_image(lazy_image, str(source))))
        frames = stream_frames(lazy_image, str(source))
    else:
        image = read_image(source)
        if len(image.data) == 1 or image.colour:
            return SourceImage(_reject_all_nan(image))
        channels = [Image(data, image.grid, image.name) for data in image.data.split(1)]
        frames = FrameStream(image.grid, len(channels), image.time_step, lambda: channels)
    for frame in frames:
        if frame.intensity_statistics[0].low != frame.intensity_statistics[0].high:
            break
    return SourceImage(_reject_all_nan(frame), frames)


def _reject_all_nan(image: Image) -> Image:
    if image.data[0, 0, 0, 0].float().isnan() and image.data.isnan().all():
        raise InputError(f"{image.name}: every voxel is NaN. Check the file.")
    return image
