"""Test cases for every op, loss and stage, shared with benchmarks.experiments.gpu.

An op or loss case takes two images (1, 2, I, J, K) and one displacement field (1, 3, I, J, K), on one device.
"""

import numpy as np
import torch

from tests.helpers.phantoms import (
    create_axis_aligned_grid,
    create_head_phantom,
    create_random_tensor,
    sample_foreground_points,
)
from transmorph import losses
from transmorph.fusion.gaussian_mixture import has_larger_variance
from transmorph.geometry.grid import create_affine_matrix
from transmorph.geometry.random import create_random_field
from transmorph.geometry.resample import resample
from transmorph.geometry.transform import Affine
from transmorph.losses.dice import LabelOverlap
from transmorph.losses.features import FeatureConsistency
from transmorph.ops import axes, bspline, conv, correlation, derivatives, histogram, interpolate, sample, search
from transmorph.ops.adam import FieldAdam
from transmorph.ops.derivatives import compute_gradient_products
from transmorph.ops.difference import compute_difference_vjp, compute_squared_difference
from transmorph.ops.filter import (
    apply_separable_filter,
    compute_box_maximum,
    compute_box_mean,
    compute_gaussian_taps,
    smooth_gaussian,
)
from transmorph.ops.inpaint import inpaint
from transmorph.ops.invert import invert_displacement
from transmorph.ops.matching import compute_matching_maps
from transmorph.ops.navier import NavierFilter
from transmorph.ops.neighbors import find_nearest_neighbors
from transmorph.ops.patches import compute_patch_distances
from transmorph.ops.resize import resize_antialiased
from transmorph.ops.vjp import compute_vjp
from transmorph.ops.warp import compose_displacements, integrate, resize_displacement, view_as_volume, warp
from transmorph.registration.registry import STAGES
from transmorph.solvers.metrics import METRICS, create_similarity
from transmorph.stage import ImagePair

_MATRIX = np.eye(4) + 0.05 * np.random.default_rng(0).normal(size=(4, 4))
_LINEAR = _MATRIX[:3, :3]
_WINDOW = correlation.CorrelationWindow((2, 1, 3), True, 1e-5, 0, False)


def create_inputs(shape, device):
    tensors = (
        create_random_tensor(1, 2, *shape),
        create_random_tensor(1, 2, *shape, seed=1),
        3 * create_random_tensor(1, 3, *shape, seed=2) - 1.5,
    )
    return [tensor.to(device) for tensor in tensors]


def create_labels(image):
    """Quantize an image to label IDs that float32 cannot represent."""
    return (3 * image[:, :1]).long() * 614454277


def _create_grid(field):
    return sample.SamplingGrid(tuple(field.shape[2:]), _MATRIX, field, _LINEAR)


def _get_weight(image):
    return image[:, :1].detach()


def _scale_shape(image, *factors):
    return [round(length * factor) for length, factor in zip(image.shape[2:], factors, strict=True)]


def _create_conv_weight(image):
    return torch.cat((image, -image))[..., :3, :3, :3] - 0.5


def _compute_second_adam_step(fixed, moving, field):
    adam = FieldAdam(_LINEAR, _LINEAR.T, (0.5, 0.9), 0.3 * field)
    adam.compute_step(field.clone())
    return adam.compute_step(field * fixed[:, :1])


def _concatenate_value_and_gradient(value, vjp):
    return torch.cat([tensor.flatten() / tensor.abs().max() for tensor in (value, vjp(value))])


def _evaluate_bspline(fixed, moving, field):
    i, j, k = bspline.compute_control_shape(fixed.shape[2:], (3, 4, 2.5))
    return bspline.evaluate_bspline(field[..., :i, :j, :k], (3, 4, 2.5), fixed.shape[2:])


def _compute_partial_volume_histogram(fixed, moving, field):
    points = _create_grid(field).to_coordinates(fixed.device)[0].flatten(1)
    return histogram.compute_partial_volume_histogram(
        fixed[0].flatten(1), moving[0], points, _get_weight(fixed).flatten(), 8
    )


def _compute_continuous_histogram(fixed, moving, field):
    """Use tetrahedra that each lie within one bin, since rounding could move samples across bin edges."""
    vertices = (((8 * image).floor() + 0.5).view(2, 1, -1).expand(-1, 4, -1) / 8 for image in (fixed, moving))
    return histogram.compute_continuous_histogram(*vertices, _get_weight(fixed).flatten(), 8)


# Keys are `module.name` within `ops`, with an optional `:variant`.
WITH_GRADIENT = {
    "axes.multiply_axis": lambda fixed, moving, field: axes.multiply_axis(fixed, 3, np.tri(5, fixed.shape[3])),
    "axes.multiply_axes": lambda fixed, moving, field: axes.multiply_axes(
        fixed, [np.tri(5, length) for length in fixed.shape[2:]]
    ),
    "bspline.evaluate_bspline": _evaluate_bspline,
    "histogram.compute_partial_volume_histogram": _compute_partial_volume_histogram,
    "conv.apply_activation": lambda fixed, moving, field: conv.apply_activation(fixed - moving, True),
    "conv.apply_convolution": lambda fixed, moving, field: conv.apply_convolution(fixed, _create_conv_weight(moving)),
    "conv.apply_convolution:concatenated": lambda fixed, moving, field: conv.apply_convolution(
        fixed[:, :1], _create_conv_weight(moving), None, "replicate", moving[:, :1, ::2, ::2, ::2], fixed.shape[2:]
    ),
    "conv.upsample_2x": lambda fixed, moving, field: conv.upsample_2x(fixed[..., ::2, ::2, ::2], fixed.shape[2:]),
    "conv.downsample_2x": lambda fixed, moving, field: conv.downsample_2x(fixed, "replicate"),
    "correlation.compute_correlation_map": lambda fixed, moving, field: correlation.compute_correlation_map(
        fixed, moving, None, _WINDOW
    ),
    "correlation.compute_local_correlation": lambda fixed, moving, field: correlation.compute_local_correlation(
        fixed, moving, _get_weight(fixed), _WINDOW
    ),
    "correlation.compute_local_moments": lambda fixed, moving, field: torch.cat(
        correlation.compute_local_moments(fixed, moving, None, _WINDOW)
    ),
    "derivatives.compute_edge_energy": lambda fixed, moving, field: derivatives.compute_edge_energy(fixed),
    "derivatives.compute_spatial_gradient": lambda fixed, moving, field: torch.cat(
        derivatives.compute_spatial_gradient(fixed)
    ),
    "difference.compute_squared_difference": lambda fixed, moving, field: compute_squared_difference(
        fixed.detach(), moving, _get_weight(fixed)
    ),
    "derivatives.compute_gradient_products": lambda fixed, moving, field: torch.cat(
        compute_gradient_products(fixed.detach(), moving)
    ),
    "filter.compute_box_mean": lambda fixed, moving, field: compute_box_mean(fixed, (2, 1, 2)),
    "filter.smooth_gaussian": lambda fixed, moving, field: smooth_gaussian(fixed, (1.0, 0.5, 2.0)),
    "filter.apply_separable_filter": lambda fixed, moving, field: apply_separable_filter(
        fixed, [compute_gaussian_taps(1.1)] * 3, "zeros"
    ),
    "histogram.evaluate_cubic_window": lambda fixed, moving, field: histogram.evaluate_cubic_window(2.5 * fixed),
    "histogram.compute_joint_histogram": lambda fixed, moving, field: histogram.compute_joint_histogram(
        fixed.view(2, -1), moving.view(2, -1), fixed.detach().view(2, -1), 16
    ),
    "matching.compute_matching_maps": lambda fixed, moving, field: compute_matching_maps(fixed, moving),
    "patches.compute_patch_distances": lambda fixed, moving, field: compute_patch_distances(fixed, 2, 1),
    "resize.resize_antialiased": lambda fixed, moving, field: resize_antialiased(
        fixed, _scale_shape(fixed, 0.45, 1.4, 1)
    ),
    "sample.SamplingGrid": lambda fixed, moving, field: (
        _create_grid(field).apply_affine(_MATRIX).to_coordinates(fixed.device)
    ),
    "sample.apply_matrix": lambda fixed, moving, field: sample.apply_matrix(_LINEAR, field),
    "sample.sample_linear": lambda fixed, moving, field: sample.sample_linear(fixed, _create_grid(field), -3.0),
    "warp.view_as_volume": lambda fixed, moving, field: view_as_volume(fixed[:, :, 0]),
    "warp.compose_displacements": lambda fixed, moving, field: compose_displacements(field, field / 2),
    "warp.integrate": lambda fixed, moving, field: integrate(field, 3),
    "warp.resize_displacement": lambda fixed, moving, field: resize_displacement(
        field, _scale_shape(fixed, 1.5, 0.5, 1.3)
    ),
    "warp.warp": lambda fixed, moving, field: warp(fixed, field),
    "warp.warp:padded": lambda fixed, moving, field: warp(fixed, field, outside=0),
    "warp.warp:2d": lambda fixed, moving, field: warp(fixed[:, :, 0], field[:, 1:, 0]),
}
FORWARD_ONLY = {
    "filter.compute_box_maximum": lambda fixed, moving, field: compute_box_maximum(fixed, (2, 0, 1)),
    "adam.FieldAdam": _compute_second_adam_step,
    "histogram.compute_continuous_histogram": _compute_continuous_histogram,
    "correlation.compute_correlation_vjp": lambda fixed, moving, field: _concatenate_value_and_gradient(
        *correlation.compute_correlation_vjp(fixed, moving, _get_weight(fixed), _WINDOW)
    ),
    "derivatives.compute_displacement_gradient": lambda fixed, moving, field: derivatives.compute_displacement_gradient(
        fixed, moving
    ),
    "derivatives.compute_jacobian_determinant": lambda fixed, moving, field: derivatives.compute_jacobian_determinant(
        field
    ),
    "difference.compute_difference_vjp": lambda fixed, moving, field: _concatenate_value_and_gradient(
        *compute_difference_vjp(fixed, moving, _get_weight(fixed))
    ),
    "histogram.compute_histogram_vjp": lambda fixed, moving, field: _concatenate_value_and_gradient(
        *histogram.compute_histogram_vjp(fixed.view(2, -1), moving.view(2, -1), fixed.view(2, -1), 16)
    ),
    "interpolate.replace_non_finite": lambda fixed, moving, field: interpolate.replace_non_finite(1 / fixed.round(), 2),
    "search.compute_cost_volume": lambda fixed, moving, field: search.compute_cost_volume(
        fixed[0], moving[0], (1, 2, 1)
    ),
    "search.aggregate_path_costs": lambda fixed, moving, field: search.aggregate_path_costs(
        search.compute_cost_volume(fixed[0], moving[0], (1, 2, 1)), 1, 0.5, 0.9
    ),
    "interpolate.sample_cubic": lambda fixed, moving, field: interpolate.sample_cubic(fixed, _create_grid(field), 0.0),
    "interpolate.sample_labels": lambda fixed, moving, field: interpolate.sample_labels(
        create_labels(fixed), _create_grid(field), 0
    ),
    "interpolate.sample_nearest_in_slabs": lambda fixed, moving, field: interpolate.sample_nearest_in_slabs(
        create_labels(fixed), _create_grid(field), 0
    ),
    "invert.invert_displacement": lambda fixed, moving, field: invert_displacement(smooth_gaussian(field, (2, 2, 2)))[
        0
    ],
    "gaussian_mixture.has_larger_variance": lambda fixed, moving, field: has_larger_variance(
        fixed[0, :, 0], moving[0, :, 0]
    ),
    "inpaint.inpaint": lambda fixed, moving, field: inpaint(field, (fixed[:, :1] > fixed.mean()).float()),
    "navier.NavierFilter": lambda fixed, moving, field: NavierFilter(
        field.shape[2:], np.array([1, 1.5, 2]), 2.0, field.device
    )(field),
    "neighbors.find_nearest_neighbors": lambda fixed, moving, field: find_nearest_neighbors(
        field.view(-1, 3)[:1500], 3
    ),
    "vjp.compute_vjp": lambda fixed, moving, field: _concatenate_value_and_gradient(*compute_vjp(torch.sin, fixed)),
    "sample.view_as_integers": lambda fixed, moving, field: sample.view_as_integers(create_labels(fixed)),
    "sample.is_in_bounds": lambda fixed, moving, field: sample.is_in_bounds(
        _create_grid(field).to_coordinates(fixed.device), fixed.shape[2:]
    ),
    "sample.sample_nearest": lambda fixed, moving, field: sample.sample_nearest(
        create_labels(fixed), _create_grid(field), 0
    ),
    "warp.warp:nearest": lambda fixed, moving, field: warp(
        create_labels(fixed), field, outside=0, interpolation="nearest"
    ),
}
OPS = WITH_GRADIENT | FORWARD_ONLY


def _create_similarity_case(loss):
    return loss, lambda fixed, moving, field, mask: loss(fixed, warp(moving, field) / 2 + fixed / 2, mask)


def _create_regularizer_case(loss):
    return loss, lambda fixed, moving, field, mask: loss(field, mask)


def _create_loss_case(loss, select_arguments):
    return loss, lambda *arguments: loss(*select_arguments(*arguments))


def _create_landmark_arguments(fixed, moving, field, mask):
    return field, *(8 * image.detach().flatten()[:15].view(1, 5, 3) for image in (fixed, moving))


_EXPORTED = [getattr(losses, name) for name in losses.__all__]
_CASE_FACTORIES = {losses.Similarity: _create_similarity_case, losses.Regulariser: _create_regularizer_case}
# Values are the loss and its case, which also takes an optional mask. Metrics use the solvers' defaults.
LOSSES = {
    **{name: _create_similarity_case(create_similarity(name)) for name in METRICS},
    **{
        f"{loss_class.__name__}{suffix}": create_case(loss_class.paper() if suffix else loss_class())
        for base, create_case in _CASE_FACTORIES.items()
        for loss_class in _EXPORTED
        for suffix in ("", ".paper")[: 1 + hasattr(loss_class, "paper")]
        if issubclass(loss_class, base) and loss_class not in (*_CASE_FACTORIES, losses.InformationMeasure)
    },
    "InverseConsistency": _create_loss_case(
        losses.InverseConsistency(), lambda fixed, moving, field, mask: (field, -field, mask)
    ),
    "LabelOverlap": _create_loss_case(
        LabelOverlap(), lambda fixed, moving, field, mask: (create_labels(fixed), create_labels(moving), field)
    ),
    "FeatureConsistency": _create_loss_case(
        FeatureConsistency(), lambda fixed, moving, field, mask: ([moving, field], [fixed, field.flip(1)])
    ),
    "LandmarkDistance": _create_loss_case(losses.LandmarkDistance(), _create_landmark_arguments),
    "Weighted": _create_similarity_case(losses.Weighted(losses.MSE, 2.0)),
}

# Every stage, and each variant that the registry lists. The network stage needs the option `model`.
STAGE_NAMES = [
    f"{name}:{variant}".rstrip(":")
    for name, entry in STAGES.items()
    for variant in (entry.variant_syntax.split("|") if entry.variant_syntax.islower() else [""])
]


def create_phantom_pair(shape, spacing=4.0):
    """Return (image, labels) of one head phantom and of its deformed, translated copy, and landmark pairs."""
    fixed, fixed_labels = create_head_phantom(create_axis_aligned_grid(shape, spacing))
    field = create_random_field(fixed.grid, np.random.default_rng(0), 0.5 * spacing, fixed.grid.edge_length_mm / 4)
    transform = field.then(Affine(create_affine_matrix(offset=(0.75 * spacing, -0.5 * spacing, 0))))
    moving = resample(fixed, fixed.grid, transform)
    moving_labels = resample(fixed_labels, fixed.grid, transform, labels=True)
    moving_points = sample_foreground_points(moving_labels, fixed.grid.voxel_count // 100 + 1)
    return (fixed, fixed_labels), (moving, moving_labels), (transform.map_points(moving_points), moving_points)


def create_image_pair(device, fixed, moving, points):
    return ImagePair(fixed[0], moving[0], device=device, points=points)
