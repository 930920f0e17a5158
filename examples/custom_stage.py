"""A custom stage: an exhaustive search for the translation along the inferior-superior axis.

It initializes a slab within a longer image, such as a chest CT within a whole-body CT:

    tm.register("chest.nii.gz", "whole_body.nii.gz", stages=[AxialSearch(radius_mm=400), "dense"])
"""

from dataclasses import dataclass

import numpy as np

import transmorph as tm


@dataclass(frozen=True)
class AxialSearch:
    """Select the axial translation with the highest normalized cross-correlation.

    Attributes:
        radius_mm: the largest translation to evaluate, in either direction.
        step_mm: the distance between candidates, and the voxel spacing at which the images are compared.
        name: identifies the stage in the progress bar and in `metrics.json`.
    """

    radius_mm: float = 200.0
    step_mm: float = 4.0
    name: str = "axial-search"

    def __call__(self, pair: tm.ImagePair, initial_transform: tm.Transform) -> tm.StageResult:
        fixed, moving = pair.images
        grid = fixed.grid.coarsened(self.step_mm)
        fixed_values = tm.resample(fixed, grid).data[None].float()
        offsets_mm = np.arange(-self.radius_mm, self.radius_mm + self.step_mm / 2, self.step_mm)
        ncc_loss, candidates, losses = tm.losses.NCC(), [], []
        for index, offset_mm in enumerate(offsets_mm):
            translation = np.eye(4)
            translation[2, 3] = offset_mm
            # A stage returns the complete map from the fixed world to the moving world, not only its increment.
            candidates.append(tm.Affine(translation).then(initial_transform))
            warped = tm.resample(moving, grid, candidates[-1])
            losses.append(ncc_loss(fixed_values, warped.data[None].float()).item())
            pair.report_progress((index + 1) / len(offsets_mm))
        best_index = int(np.argmin(losses))
        return tm.StageResult(candidates[best_index], diagnostics={"offset_mm": float(offsets_mm[best_index])})
