"""The result of a registration, and the files of its directory."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from transmorph.geometry.image import Image
from transmorph.geometry.jacobian import compute_jacobian_map
from transmorph.geometry.transform import Affine, Transform
from transmorph.io.atomic import write_directory_atomically
from transmorph.io.images import get_default_suffix, write_image
from transmorph.io.json_text import format_json
from transmorph.io.transforms import write_transform
from transmorph.registration.config import parse_extra_outputs
from transmorph.report.html.page import render_report
from transmorph.report.html.scene import ReportScene
from transmorph.report.html.thumbnail import render_thumbnail
from transmorph.workflows.register.inputs import ImageInputs


@dataclass(frozen=True)
class Result:
    """The result of registering one pair.

    Attributes:
        transform: maps the fixed world to the moving world.
        warped: the moving image on the fixed grid.
        warped_labels: the moving labels on the fixed grid, if there are any.
        metrics: the content of `metrics.json`.
        fixed: the fixed image with its annotations.
        moving: the moving image with its annotations.
        input_paths: the files that `save` must not replace.
        initial_transform: the transform before the first stage.
        maps: images on the fixed grid, by file stem: `uncertainty`, and the two maps of a Bayesian network.
    """

    transform: Transform
    warped: Image
    warped_labels: Image | None
    metrics: dict[str, Any]
    fixed: ImageInputs = field(repr=False)
    moving: ImageInputs = field(repr=False)
    input_paths: Sequence[Path] = field(default=(), repr=False)
    initial_transform: Transform = field(default_factory=Affine, repr=False)
    maps: Mapping[str, Image] = field(default_factory=dict, repr=False)

    @property
    def verdict(self) -> str:
        """`ok`, `check` or `failed`; `metrics["reasons"]` lists the reasons."""
        return self.metrics["verdict"]

    @property
    def uncertainty(self) -> Image | None:
        """The 90% confidence radius, in mm, of each fixed voxel's correspondence; None unless it was requested."""
        return self.maps.get("uncertainty")

    def report(self) -> str:
        """Return the text of `report.html`."""
        return render_report(self._create_scene(), self.metrics)

    def render_thumbnail(self) -> bytes:
        """Return a small JPEG of the fixed image's edges over the warped image."""
        return render_thumbnail(self._create_scene())

    def save(self, folder: str | PathLike[str], outputs: str | Iterable[str] = (), overwrite: bool = False) -> Path:
        """Write the result directory atomically.

        Args:
            folder: the output directory.
            outputs: extra files to write: any of inverse, jacobian and warp.
            overwrite: whether to replace an existing result.

        Returns:
            The output directory.
        """
        extra_outputs = parse_extra_outputs(outputs)
        with write_directory_atomically(folder, overwrite, self.input_paths) as staging_directory:
            self.write_files(staging_directory, extra_outputs)
        return Path(folder)

    def write_files(self, directory: Path, extra_outputs: Sequence[str]) -> dict[str, Any]:
        """Write the files of `save` directly, without staging.

        Args:
            directory: an existing empty directory.
            extra_outputs: the result of `parse_extra_outputs`.

        Returns:
            The metrics as written.
        """
        fixed_grid, moving_grid, metrics = self.fixed.image.grid, self.moving.image.grid, self.metrics
        write_transform(self.transform, directory / "transform.h5", fixed_grid, moving_grid)
        for name, image, source in (
            ("warped", self.warped, self.moving.image),
            ("warped_labels", self.warped_labels, self.moving.labels),
        ):
            if image and source:
                write_image(image, directory / f"{name}{get_default_suffix(image.grid, source)}", like=source)
        for name, image in self.maps.items():
            write_image(image, directory / f"{name}.nii.gz")
        if "inverse" in extra_outputs:
            inverse = self.transform.inverse()
            write_transform(inverse, directory / "inverse.h5", moving_grid, fixed_grid)
            metrics = metrics | {"inverse_residual_mm": inverse.residual}
        if "jacobian" in extra_outputs:
            write_image(compute_jacobian_map(self.transform, fixed_grid), directory / "jacobian.nii.gz")
        if "warp" in extra_outputs:
            write_transform(self.transform, directory / "warp.nii.gz", fixed_grid, moving_grid)
        (directory / "report.html").write_text(self.report(), encoding="utf-8")
        (directory / "metrics.json").write_text(format_json(metrics), encoding="utf-8")
        return metrics

    def _create_scene(self) -> ReportScene:
        fixed, moving = _get_display_image(self.fixed), _get_display_image(self.moving)
        labels = self.fixed.labels, self.moving.labels
        warped = self.warped if moving.data is self.moving.image.data else None, self.warped_labels
        return ReportScene(fixed, moving, self.initial_transform, self.transform, *labels, self.maps, *warped)


def _get_display_image(inputs: ImageInputs) -> Image:
    """Return a colour image unchanged, and otherwise the first channel that the stages compared."""
    if inputs.image.colour:
        return inputs.image
    image = inputs.metric_image
    return image if len(image.data) == 1 else Image(image.data[:1], image.grid)
