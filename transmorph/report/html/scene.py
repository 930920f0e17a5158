"""The data that the report displays, encoded within a size limit."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from transmorph.geometry.grid import Grid, apply_affine
from transmorph.geometry.image import Image
from transmorph.geometry.transform import Affine, Transform, compose_transforms
from transmorph.io.coordinates import get_length_unit
from transmorph.report.html import layers, maps
from transmorph.report.html.encoding import QuantizedVolume, encode_field, encode_mask
from transmorph.report.html.maps import MapDescription
from transmorph.report.views import ReportView, select_views

_MAX_LAYER_BYTES = 7_700_000  # Leaves 300 kB of the 8 MB limit for the rest of the page, which needs far less.
_MAX_VOXEL_COUNTS = {2: 2_000_000, 3: 9_000_000}  # Of the display grid, by dimensions. The time grows with it.
_MAX_DOWNSAMPLED_VOXEL_COUNT = 6_000_000  # For a larger image, whose resampling adds to the time per voxel.
_MAX_AXIS_LENGTH = 4096  # Voxels.
_MAX_RESAMPLED_VOXEL_COUNT = 2_200_000  # Of labels and a Jacobian that are not on their own grid.
_MAX_SMOOTH_VOXEL_COUNT = 600_000  # Of the displacement and of each map.
_DISPLACEMENT_STEP_VOXELS = 1 / 16
_MAX_MAP_COUNT = 8
_MAX_SMALL_VOXEL_COUNT = 1_000_000  # A small image is magnified, and so are its artefacts.
_SMALL_JPEG_QUALITY, _JPEG_QUALITY, _MIN_JPEG_QUALITY = 96, 88, 75


@dataclass(frozen=True)
class ReportScene:
    """The images and transforms of a registration report.

    Attributes:
        fixed: the fixed image, single-channel or colour.
        moving: the moving image, single-channel or colour.
        initial_transform: the transform displayed as "before".
        transform: the transform displayed as "after".
        fixed_labels: the fixed label map, if any.
        moving_labels: the moving label map, if any.
        maps: images in the fixed world, as in `Result.maps`.
        warped: `moving` resampled through `transform`, if that is already computed.
        warped_labels: likewise for `moving_labels`.
    """

    fixed: Image
    moving: Image
    initial_transform: Transform
    transform: Transform
    fixed_labels: Image | None = None
    moving_labels: Image | None = None
    maps: Mapping[str, Image] = field(default_factory=dict)
    warped: Image | None = None
    warped_labels: Image | None = None

    def describe_scalar_maps(self) -> dict[str, MapDescription]:
        """Return the texts of the maps that are drawn with a colour bar, by name."""
        names = (name for name in self.maps if name != maps.UNMATCHED_MAP_NAME)
        unit = get_length_unit(self.fixed.grid)
        return {name: maps.describe_map(name, unit) for name in islice(names, _MAX_MAP_COUNT)}

    def encode_layers(self, has_folds: bool = False, poorest_position: ArrayLike | None = None) -> str:
        """Encode the viewer's data, lowering first the JPEG quality and then the resolution to fit the size limit.

        Args:
            has_folds: whether the transform is known to fold, if only between the voxels of the display grid.
            poorest_position: (3,), the fixed-world position of the verdict's poorest match, if known.

        Returns:
            A `SceneData` of `decode.js`, as JSON that is safe in a script element.
        """
        grid = self.fixed.grid
        max_voxel_count = _MAX_VOXEL_COUNTS[grid.ndim]
        if grid.voxel_count > max_voxel_count:
            max_voxel_count = min(max_voxel_count, _MAX_DOWNSAMPLED_VOXEL_COUNT)
        while True:
            grid = grid.resized(np.minimum(grid.shape, _MAX_AXIS_LENGTH).tolist()).limit_voxel_count(max_voxel_count)
            data = self._sample_layers(grid, has_folds, poorest_position)
            is_small = grid.voxel_count <= _MAX_SMALL_VOXEL_COUNT
            for quality in (_SMALL_JPEG_QUALITY if is_small else _JPEG_QUALITY, _MIN_JPEG_QUALITY):
                text = json.dumps(data, default=partial(QuantizedVolume.encode, quality=quality), separators=(",", ":"))
                if len(text) <= _MAX_LAYER_BYTES:
                    return text.replace("<", r"\u003c")
            # Noise barely compresses. The size falls about in proportion to the number of voxels.
            max_voxel_count = int(0.8 * grid.voxel_count * _MAX_LAYER_BYTES / len(text))

    def _sample_layers(self, grid: Grid, has_folds: bool, poorest_position: ArrayLike | None) -> dict[str, Any]:
        """Return the content of the JSON, in which each `QuantizedVolume` is still to be encoded."""
        fixed_grid, transforms = self.fixed.grid, {"before": self.initial_transform, "after": self.transform}
        # Labels and the Jacobian take several times longer to resample than an image.
        coarse_grid = grid.limit_voxel_count(_MAX_RESAMPLED_VOXEL_COUNT)
        smooth_grid = grid.limit_voxel_count(_MAX_SMOOTH_VOXEL_COUNT)
        images, boundaries = self._sample_images(grid), self._sample_boundaries(grid, coarse_grid)
        jacobian_grid = grid if grid.matches(fixed_grid) else coarse_grid
        jacobian, has_displayed_folds = maps.sample_jacobian(self.transform, jacobian_grid)
        map_layers, spots = self._sample_maps(grid, smooth_grid, has_folds or has_displayed_folds)
        if poorest_position is not None:
            spots.append(self._create_spot("Poorest match", "edges", poorest_position))
        affines = [component for component in self.initial_transform.components if isinstance(component, Affine)]
        initial_affine = compose_transforms(affines)
        assert isinstance(initial_affine, Affine)
        step_mm = _DISPLACEMENT_STEP_VOXELS * grid.min_spacing
        return {
            "shape": fixed_grid.shape,
            "unit": get_length_unit(fixed_grid),
            "voxelToWorld": fixed_grid.affine[:3].tolist(),
            "movingToVoxel": (fixed_grid.world_to_voxel @ np.linalg.pinv(initial_affine.matrix))[:3].tolist(),
            "views": [self._describe_view(view) for view in select_views(self.fixed)],
            "windows": {
                role: {"range": layers.get_window(image), "isCt": layers.is_ct(image)}
                for role, image in (("fixed", self.fixed), ("moving", self.moving))
            },
            "images": images,
            "jacobian": jacobian,
            "boundaries": boundaries,
            "displacements": {
                phase: encode_field(layers.sample_displacement(transform, fixed_grid, smooth_grid.voxel_count), step_mm)
                for phase, transform in transforms.items()
            },
            **map_layers,
            "spots": spots,
        }

    def _sample_images(self, grid: Grid) -> dict[str, QuantizedVolume]:
        fixed_values, moving_values = map(layers.select_code_values, (self.fixed, self.moving))
        sources = self._get_sources(self.fixed, self.moving, self.warped)
        return {
            name: QuantizedVolume.from_image(
                layers.sample_intensities(image, grid, transform), fixed_values if name == "fixed" else moving_values
            )
            for name, (image, transform) in sources.items()
        }

    def _sample_boundaries(self, grid: Grid, coarse_grid: Grid) -> dict[str, list[dict[str, Any]]]:
        sources, boundaries = self._get_sources(self.fixed_labels, self.moving_labels, self.warped_labels), {}
        for name, (labels, transform) in sources.items():
            label_grid = grid if layers.is_aligned(labels, grid, transform) else coarse_grid
            masks = layers.compute_label_boundaries(labels, label_grid, transform)
            boundaries[name] = [encode_mask(mask, label_grid) for mask in masks]
        return boundaries

    def _get_sources(
        self, fixed: Image | None, moving: Image | None, warped: Image | None
    ) -> dict[str, tuple[Image, Transform | None]]:
        """Return the image of each layer that exists, and the transform from the fixed world to its world."""
        after = (warped, None) if warped else (moving, self.transform)
        sources = {"fixed": (fixed, None), "before": (moving, self.initial_transform), "after": after}
        return {name: (image, transform) for name, (image, transform) in sources.items() if image}

    def _sample_maps(
        self, grid: Grid, smooth_grid: Grid, has_folds: bool
    ) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Return the entries `masks` and `maps` of the JSON, and the worst spot of each."""
        masks, scalar_maps, spots = {}, [], []
        if has_folds and (folds := maps.locate_folds(self.transform, self.fixed.grid, grid)):
            masks["folded"], position = folds
            spots.append(self._create_spot("Worst fold", "jacobian", position))
        for index, (name, description) in enumerate(self.describe_scalar_maps().items()):
            layer, position = maps.sample_scalar_map(self.maps[name], self.fixed, smooth_grid)
            scalar_maps.append(layer | description._asdict())
            spots.append(self._create_spot(description.worst, f"map{index}", position))
        if unmatched := self.maps.get(maps.UNMATCHED_MAP_NAME):
            (masks["fixedOnly"], masks["movingOnly"]), position = maps.sample_unmatched_map(unmatched, smooth_grid)
            spots.append(self._create_spot("Unmatched tissue", "unmatched", position))
        return {"masks": masks, "maps": scalar_maps}, spots

    def _create_spot(self, label: str, mode: str, position: ArrayLike) -> dict[str, Any]:
        voxel = apply_affine(self.fixed.grid.world_to_voxel, position).clip(0, np.subtract(self.fixed.grid.shape, 1))
        return {"label": label, "mode": mode, "voxel": voxel.round().astype(int).tolist()}

    def _describe_view(self, view: ReportView) -> dict[str, Any]:
        """Return a `View` of `decode.js`, which refers to the fixed grid's own axes and directions."""
        view_to_fixed = np.rint(self.fixed.grid.world_to_voxel @ view.grid.affine)
        signs = view_to_fixed[:3, :3].sum(0)
        return {
            "name": view.name,
            "axes": np.abs(view_to_fixed[:3, :3]).argmax(0).tolist(),
            "edgeVectors": (view.edge_vectors * signs[:2]).T.ravel().tolist(),
            "middleIndex": int(apply_affine(view_to_fixed, (0, 0, view.middle_index)) @ np.abs(view_to_fixed[:3, 2])),
            "orientationLabels": view.orientation_labels,
        }
