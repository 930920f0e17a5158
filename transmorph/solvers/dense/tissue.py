"""The tissue prior between two images of one subject: soft tissue keeps its volume, and bone keeps its shape."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from transmorph.geometry.grid import Grid
from transmorph.geometry.image import Image
from transmorph.ops.filter import compute_box_maximum
from transmorph.ops.resize import resize_antialiased
from transmorph.preprocessing.hounsfield import is_ct
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.runtime.device import copy_to_device
from transmorph.solvers.foreground import get_background_value

_MIN_TISSUE_HU, _MIN_BONE_HU = -300, 200  # Aerated lung is below the first.
_MIN_TISSUE_CONTRAST = 0.08  # Without Hounsfield units: the difference from the background, as a fraction of the range.
_OPENING_RADIUS_MM, _OPENING_SPACING_MM = 4.0, 2.5  # A rib is thinner than the box. The coarse level has less noise.
_MIN_RIDGE_HU = 100  # Of bone, above the opened image.
_FULL_BONE_FRACTION = 0.25  # Of a control cell. A rib is thinner than a cell.
_SOFT_TISSUE_RANGE_HU = -200, 400  # From fat to contrast agent.
# Per HU, inside and outside that range. A variance of 1e-4 is then 10 HU in soft tissue, and 35 HU in lung and bone.
_SOFT_TISSUE_GAIN, _BASE_GAIN = 1 / 1000, 1 / 3500
# The weights are relative to local correlation. A penalty is quadratic up to the second value. Beyond it, that of the
# volume is logarithmic, so that clear evidence in the images overrides it, and that of bone is linear.
_VOLUME_WEIGHT, _QUADRATIC_VOLUME_CHANGE = 0.01, 0.1
_RIGIDITY_WEIGHT, _QUADRATIC_BONE_STRAIN = 0.5, 0.03


class TissueMap(NamedTuple):
    """The fraction of each voxel that two classes of tissue fill. Each tensor is (1, 1, I, J, K).

    Attributes:
        incompressible: everything but air and aerated lung.
        bone: None unless the image is a CT.
    """

    incompressible: Tensor
    bone: Tensor | None

    def resize(self, shape: tuple[int, ...]) -> "TissueMap":
        """Return the fractions on another grid of the same extent, of `shape` (I, J, K)."""
        bone = None if self.bone is None else resize_antialiased(self.bone, shape)
        return TissueMap(resize_antialiased(self.incompressible, shape), bone)


def classify_tissue(image: Image, level: ImagePyramid) -> TissueMap:
    """Classify voxels by their intensity, and bone also by its shape.

    Args:
        image: the original image, which defines the intensity unit.
        level: a level of its pyramid.

    Returns:
        The classes, on the grid of `level`.
    """
    if not is_ct(image):
        contrast = (level.values[:, :1] - get_background_value(image)).abs()
        return TissueMap((contrast > _MIN_TISSUE_CONTRAST).float(), None)
    hounsfield, coarse = _convert_to_hounsfield(image, level), level.get_level(_OPENING_SPACING_MM)
    # Contrast agent reaches the intensity of bone. But a chamber, an organ or a large vessel is a plateau, which the
    # opening preserves, and a pulmonary vessel lies in air. Cortical bone is a thin ridge above the tissue around it.
    radii = np.maximum(np.round(_OPENING_RADIUS_MM / coarse.grid.spacing), 1).astype(int)
    eroded = -compute_box_maximum(-_convert_to_hounsfield(image, coarse), radii.tolist())
    opened = compute_box_maximum(eroded, (radii + 1).tolist())  # The margin covers a plateau's curved boundary.
    surroundings = resize_antialiased(opened, level.grid.shape)
    is_ridge = (hounsfield - surroundings > _MIN_RIDGE_HU) & (surroundings > _MIN_TISSUE_HU)
    return TissueMap((hounsfield > _MIN_TISSUE_HU).float(), (is_ridge & (hounsfield > _MIN_BONE_HU)).float())


def amplify_soft_tissue(image: Image, pyramid: ImagePyramid) -> ImagePyramid:
    """Rescale a CT so that its faint soft-tissue contrast exceeds the variance floor of local correlation.

    Args:
        image: the original CT.
        pyramid: its pyramid.

    Returns:
        A pyramid whose first channel is a piecewise linear, increasing function of the Hounsfield units.
    """
    hounsfield = _convert_to_hounsfield(image, pyramid)
    values = (
        hounsfield.clamp(*_SOFT_TISSUE_RANGE_HU).mul_(_SOFT_TISSUE_GAIN - _BASE_GAIN).add_(hounsfield, alpha=_BASE_GAIN)
    )
    return replace(pyramid, values=torch.cat((values, pyramid.values[:, 1:]), 1))


def _convert_to_hounsfield(image: Image, level: ImagePyramid) -> Tensor:
    statistics = image.intensity_statistics[0]
    return statistics.low + (statistics.high - statistics.low) * level.values[:, :1]


class TissuePrior:
    """The penalty on a transform's volume change in incompressible tissue, and on its strain in bone.

    Args:
        tissue: the classes of the fixed image, at any resolution.
        control_grid: the grid of the displacement.
        linear_part: (3, 3), of the transform that follows the displacement. Its scale and shear are penalized too.
        volume_weight: the factor on the penalty on volume change, a number or (1, 1, *control_grid.shape).
    """

    def __init__(
        self, tissue: TissueMap, control_grid: Grid, linear_part: np.ndarray, volume_weight: Tensor | float = 1.0
    ) -> None:
        incompressible, bone = tissue.resize(control_grid.shape)
        device, node_count = incompressible.device, control_grid.voxel_count
        # The square frees the cells at the boundary of a lung, whose volume does change.
        self._volume_weight = _VOLUME_WEIGHT / node_count * (volume_weight * incompressible.square()).flatten()
        self._bone_weight = None
        if bone is not None:
            self._bone_weight = _RIGIDITY_WEIGHT / node_count * (bone.flatten() / _FULL_BONE_FRACTION).clamp(max=1)
        to_world = (control_grid.spacing[:, None] * control_grid.world_to_voxel[:3, :3]).T
        self._to_jacobian = copy_to_device(np.kron(to_world, linear_part), device, torch.float32)
        self._linear_part = copy_to_device(linear_part.T.reshape(9, 1), device, torch.float32)

    def compute_penalty(self, derivatives: Tensor) -> Tensor:
        """Return the scalar penalty for `derivatives` (1, 9, I, J, K): the displacement's, per mm along each axis."""
        x, y, z = torch.addmm(self._linear_part, self._to_jacobian, derivatives.view(9, -1)).split(3)  # The columns.
        volume_change = (x * torch.linalg.cross(y, z, dim=0)).sum(0) - 1
        penalty = self._volume_weight @ (volume_change / _QUADRATIC_VOLUME_CHANGE).square().log1p()
        if self._bone_weight is None:
            return penalty
        # The squared Frobenius norm of Green's strain tensor, which is 0 for a rotation.
        normal = torch.stack([column.square().sum(0) - 1 for column in (x, y, z)])
        shear = torch.stack([(first * second).sum(0) for first, second in ((x, y), (y, z), (z, x))])
        squared_strain = normal.square().sum(0) / 4 + shear.square().sum(0) / 2
        return penalty + self._bone_weight @ (squared_strain + _QUADRATIC_BONE_STRAIN**2).sqrt()
