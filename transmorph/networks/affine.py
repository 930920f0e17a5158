"""The affine network: rotation, scale, shear and translation in millimetres, at any image size."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from transmorph.networks.base import Prediction, restrict_to_plane
from transmorph.networks.layers.swin import SwinEncoder
from transmorph.networks.multipass import MultipassNetwork, PassOptions
from transmorph.networks.options import BackboneOptions
from transmorph.runtime.device import copy_to_device

_RIDGE_WEIGHT = 1e-3  # Keeps the normal equations non-singular when the tokens are coplanar.


class AffineNetwork(MultipassNetwork):
    """Predicts a displacement and a confidence per token, and fits an affine transform by weighted least squares.

    No weight depends on the number of tokens. Coordinates are in mm from the image centre, along the array axes.
    Matrices are float64, which neither autocast nor TF32 rounds. The linear algebra avoids `torch.linalg`, which
    synchronizes with the GPU and has no ONNX equivalent.

    Args:
        architecture: the name in the registry.
        options: the encoder's options.
        pass_options: the coarse-to-fine schedule and the input channels.
    """

    option_groups = (BackboneOptions, PassOptions)
    linear = True

    def __init__(self, architecture: str, options: BackboneOptions, pass_options: PassOptions) -> None:
        super().__init__(architecture, options, pass_options)
        self.options, self.spacing = options, (1.0,) * options.ndim
        self.encoder = SwinEncoder(replace(options, in_channels=self.backbone_channels, transformer_skips=True))
        self.votes = nn.ModuleList(nn.Linear(width, options.ndim + 1, bias=False) for width in options.stage_channels)
        for weight in self.votes.parameters():
            nn.init.normal_(weight, std=1e-5)

    def set_spacing(self, spacing: tuple[float, ...]) -> None:
        self.spacing = tuple(spacing)

    def forward(self, fixed: Tensor, moving: Tensor, overlap: Tensor | None = None) -> Prediction:
        levels, shape = self._build_pass_inputs(fixed, moving, overlap), fixed.shape[2:]
        extent_mm = [length * spacing for length, spacing in zip(shape, self.spacing, strict=True)]
        matrix = torch.eye(self.ndim + 1, dtype=torch.float64, device=fixed.device).expand(len(fixed), -1, -1)
        displacements = []
        for level in levels:
            to_mm, to_index = _build_coordinate_matrices(level.shape, extent_mm, fixed.device)
            network_input = self._build_input(level, _compute_displacement(to_index @ matrix @ to_mm, level.shape))
            matrix = matrix @ build_affine_matrices(self._estimate_parameters(network_input, to_mm, max(extent_mm) / 2))
            displacements.append(_compute_displacement(to_index @ matrix @ to_mm, level.shape))
        to_mm, to_index = _build_coordinate_matrices(shape, extent_mm, fixed.device)
        matrix = to_index @ matrix @ to_mm
        return Prediction(_compute_displacement(matrix, shape), tuple(displacements[:-1]), matrix=matrix)

    def _estimate_parameters(self, network_input: Tensor, to_mm: Tensor, radius_mm: float) -> Tensor:
        """Fit the (B, ndim, ndim + 1) parameters of `build_affine_matrices` to the tokens' displacements."""
        shape, device = network_input.shape[2:], network_input.device
        outputs, token_centers = [], []
        for stage, (features, head) in enumerate(zip(self.encoder(network_input), self.votes, strict=True)):
            stride = self.options.patch_size * 2**stage
            outputs.append(head(features.flatten(2).mT).double())
            axes = [(torch.arange(count, device=device) + 0.5) * stride - 0.5 for count in features.shape[2:]]
            axes = [centers.clamp(max=length - 1) for centers, length in zip(axes, shape, strict=True)]
            token_centers.append(torch.cartesian_prod(*axes, axes[0].new_ones(1)).double())
        displacements, confidence = torch.cat(outputs, 1).split(self.ndim, 2)
        displacements_mm = restrict_to_plane(displacements.mT, shape).mT * to_mm.diagonal()[:-1]
        column_scales = copy_to_device([1 / radius_mm] * self.ndim + [1], device, to_mm.dtype)
        design = torch.cat(token_centers) @ to_mm.T * column_scales
        weighted = (confidence.softmax(1) * design).mT
        ridge = torch.diag(copy_to_device([_RIDGE_WEIGHT] * self.ndim + [0], device, to_mm.dtype))
        return _solve_positive_definite(weighted @ design + ridge, weighted @ displacements_mm).mT * column_scales


def build_affine_matrices(parameters: Tensor) -> Tensor:
    """Build `shear @ scale @ rotation` followed by a translation; to first order, the identity plus `parameters`.

    Args:
        parameters: (B, n, n + 1). The last column is the translation and the diagonal holds the log-scales. The
            lower triangle holds the rotation angles in radians; the shears are the upper triangle plus its transpose.

    Returns:
        Homogeneous matrices (B, n + 1, n + 1) with a positive determinant.
    """
    block, translation = parameters[..., :-1], parameters[..., -1:]
    homogeneous = torch.eye(translation.shape[1] + 1, dtype=parameters.dtype, device=parameters.device)
    identity, angles = homogeneous[:-1, :-1], block.tril(-1)
    shear = identity + block.triu(1) + angles.mT
    scales = block.diagonal(dim1=1, dim2=2).tanh().exp()
    # Rodrigues' formula. The 1e-24 keeps it and its gradient finite at an angle of 0.
    skew, angle = angles - angles.mT, (angles.square().sum((1, 2), keepdim=True) + 1e-24).sqrt()
    rotation = identity + angle.sin() / angle * skew + 2 * ((angle / 2).sin() / angle).square() * (skew @ skew)
    linear = (shear * scales[:, None]) @ rotation
    return torch.cat((torch.cat((linear, translation), 2), homogeneous[-1:].expand(len(parameters), -1, -1)), 1)


def _solve_positive_definite(matrix: Tensor, right_hand_side: Tensor) -> Tensor:
    """Solve (B, n, n) systems by Gauss-Jordan elimination. Positive definite matrices need no pivoting."""
    size, augmented = matrix.shape[1], torch.cat((matrix, right_hand_side), 2)
    identity = torch.eye(size, dtype=augmented.dtype, device=augmented.device)
    for i in range(size):
        pivot_row = augmented[:, i, None] / augmented[:, i, i, None, None]
        augmented = augmented - (augmented[:, :, i, None] - identity[:, i, None]) * pivot_row
    return augmented[:, :, size:]


def _build_coordinate_matrices(shape: torch.Size, extent_mm: list[float], device: torch.device) -> list[Tensor]:
    """Build the matrix from voxel indices to mm from the image centre, and its inverse."""

    def build_matrix(scales: list[float], offsets: list[float]) -> Tensor:
        rows = [[scale * (i == j) for j in range(len(shape))] + [offsets[i]] for i, scale in enumerate(scales)]
        return copy_to_device([*rows, [0] * len(shape) + [1]], device, torch.float64)

    spacings = [extent / length for extent, length in zip(extent_mm, shape, strict=True)]
    origin = [(spacing - extent) / 2 for spacing, extent in zip(spacings, extent_mm, strict=True)]
    center_index = [(length - 1) / 2 for length in shape]
    return [build_matrix(spacings, origin), build_matrix([1 / spacing for spacing in spacings], center_index)]


def _compute_displacement(matrix: Tensor, shape: torch.Size) -> Tensor:
    """Compute the displacement field (B, ndim, *shape) of matrices that map voxel indices to voxel indices."""
    ndim = len(shape)
    coefficients = (matrix - torch.eye(ndim + 1, device=matrix.device))[:, :ndim].float()
    *gradients, displacement = coefficients.view(*coefficients.shape, *[1] * ndim).unbind(2)
    for axis, gradient in enumerate(gradients):
        indices = torch.arange(shape[axis], device=matrix.device).view(-1, *[1] * (ndim - 1 - axis))
        displacement = displacement + gradient * indices
    return displacement
