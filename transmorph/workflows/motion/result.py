"""The result of a motion correction, and its output directory."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from transmorph.geometry.image import Image
from transmorph.geometry.resample import Resampler
from transmorph.geometry.transform import Transform
from transmorph.io.atomic import write_directory_atomically
from transmorph.io.errors import PathName, expand_path
from transmorph.io.gradient_tables import GradientTable, write_gradient_table
from transmorph.io.images import FrameStream, write_frames, write_image
from transmorph.io.json_text import format_json
from transmorph.io.transforms.series import FrameTransforms, write_frame_transforms
from transmorph.report.previews.motion import write_motion_plot
from transmorph.workflows.apply.frames import resample_frames
from transmorph.workflows.apply.source import SourceImage, stack_frames
from transmorph.workflows.motion.parameters import MotionTable, write_motion_table
from transmorph.workflows.transform_chain import read_transform_chain

OUTPUT_FILENAMES = ("corrected.nii.gz", "reference.nii.gz", "motion.tsv", "motion.png", "metrics.json")


@dataclass(frozen=True)
class MotionCorrectionResult:
    """The transforms and motion parameters of a time series.

    Attributes:
        transforms: one map per frame, from the reference world to the frame's world.
        reference: the image that the frames were aligned to.
        table: the columns of `motion.tsv`, with NaN for n/a.
        metrics: the contents of `metrics.json`.
        series: the uncorrected frames.
        input_paths: the files that `save` must not replace.
        gradients: if the series has a gradient table, its `bvals` and the rotated `bvecs` of `corrected`.
    """

    transforms: Sequence[Transform] | FrameTransforms = field(repr=False)
    reference: Image
    table: MotionTable = field(repr=False)
    metrics: dict[str, Any]
    series: FrameStream = field(repr=False)
    input_paths: Sequence[Path] = field(default=(), repr=False)
    gradients: GradientTable | None = field(default=None, repr=False)

    @cached_property
    def corrected(self) -> Image:
        """The motion-corrected series, on the reference grid."""
        return stack_frames(self._stream_corrected_frames(), "corrected")

    def _stream_corrected_frames(self) -> FrameStream:
        grid, interpolation = self.reference.grid, self.metrics["settings"]["interpolation"]
        create_resampler = partial(Resampler, self.series.grid, grid, interpolation=interpolation, antialias=True)
        source = SourceImage(next(iter(self.series)), self.series)
        return resample_frames(read_transform_chain(self, per_frame=True), source, grid, create_resampler)

    def save(self, output_directory: PathName, overwrite: bool = False) -> Path:
        """Write the output directory atomically.

        Args:
            output_directory: the directory to create.
            overwrite: whether to replace an existing result.

        Returns:
            The path of the directory.
        """
        with write_directory_atomically(output_directory, overwrite, self.input_paths) as directory:
            write_frame_transforms(self.transforms, directory, self.reference.grid, self.series.grid)
            self.write_derived_files(directory)
        return expand_path(output_directory)

    def write_derived_files(self, directory: Path) -> None:
        """Write every output except the transforms.

        Args:
            directory: an existing directory.
        """
        corrected, reference, table, plot, metrics = (directory / name for name in OUTPUT_FILENAMES)
        write_frames(self._stream_corrected_frames(), corrected)
        if self.gradients:
            write_gradient_table(self.gradients, corrected)
        write_image(self.reference, reference)
        write_motion_table(self.table, table)
        write_motion_plot(plot, self.table, self.series.time_step)
        metrics.write_text(format_json(self.metrics), encoding="utf-8")
