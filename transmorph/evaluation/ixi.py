"""Metrics of the TransMorph paper's IXI benchmark, which uses FreeSurfer labels."""

import numpy as np
import torch
from torch import Tensor

from transmorph.ops.interpolate import sample_labels
from transmorph.ops.sample import SamplingGrid

STRUCTURE_LABELS = {
    "brain_stem": (16,),
    "thalamus": (10, 49),
    "cerebellum_cortex": (8, 47),
    "cerebral_white_matter": (2, 41),
    "cerebellum_white_matter": (7, 46),
    "putamen": (12, 51),
    "ventral_dc": (28, 60),
    "pallidum": (13, 52),
    "caudate": (11, 50),
    "lateral_ventricle": (4, 43),
    "hippocampus": (17, 53),
    "third_ventricle": (14,),
    "fourth_ventricle": (15,),
    "amygdala": (18, 54),
    "cerebral_cortex": (3, 42),
    "csf": (24,),
    "choroid_plexus": (31, 63),
}
EVALUATED_LABELS = sorted(label for labels in STRUCTURE_LABELS.values() for label in labels)
VALID_LABELS = (*EVALUATED_LABELS, 5, 26, 30, 44, 58, 62, 72, 77, 80, 85, 251, 252, 253, 254, 255)
"""The labels that take part in the argmax of the warp. Any other label counts as background."""


def warp_labels_linear(moving: Tensor, displacement: Tensor) -> Tensor:
    """Warp a label map by linear interpolation of its one-hot masks, followed by an argmax.

    Args:
        moving: (X, Y, Z) FreeSurfer labels.
        displacement: (1, 3, X, Y, Z), in voxels.

    Returns:
        (X, Y, Z) uint8 labels.
    """
    labels = moving.numpy()
    valid_labels = torch.from_numpy(np.where(np.isin(labels, VALID_LABELS), labels, 0).astype(np.uint8, order="C"))
    points = SamplingGrid(tuple(displacement.shape[2:]), displacement=displacement).to_coordinates(displacement.device)
    max_index = points.new_tensor(valid_labels.shape).view(1, 3, 1, 1, 1) - 1
    # Past the outermost voxel centres all one-hot masks decay equally, so the border label extends by one voxel.
    inside = ((points > -1) & (points < max_index + 1)).all(1)[0]
    clamped = torch.minimum(points.clamp_(min=0), max_index).contiguous()
    positions = SamplingGrid(tuple(displacement.shape[2:]), np.zeros((4, 4)), clamped)
    return sample_labels(valid_labels[None, None], positions, 0)[0, 0] * inside


def compute_structure_dice(label_dice: dict[int, float]) -> dict[str, float]:
    """Average the Dice scores of the left and right label of each structure.

    Args:
        label_dice: Dice by label ID. A missing label counts as 0.

    Returns:
        Dice by structure name.
    """
    return {
        name: sum(label_dice.get(label, 0.0) for label in labels) / len(labels)
        for name, labels in STRUCTURE_LABELS.items()
    }
