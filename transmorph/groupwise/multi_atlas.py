"""Multi-atlas segmentation, with one atlas in memory at a time."""

from collections.abc import Sequence
from typing import Any

import torch

from transmorph.geometry.image import Image
from transmorph.geometry.transform import Transform
from transmorph.groupwise.atlas_voter import AtlasVoter
from transmorph.groupwise.label_votes import LabelVotes
from transmorph.preprocessing.pyramid import ImagePyramid
from transmorph.registration.quality.verdict import assess_quality
from transmorph.registration.runner import run_stages
from transmorph.solvers.auto.analysis import PairAnalysis
from transmorph.stage import ImagePair, Stage

_VOTE_SIGMA = 0.55  # Voxels.


class MultiAtlasLabeler:
    """Registers atlases to an image and fuses their labels.

    Args:
        image: the single-channel image to label.
        mask: its mask, if any.
        stages: the registration stages.
        device: the device to register on.
    """

    def __init__(self, image: Image, mask: Image | None, stages: Sequence[Stage], device: torch.device) -> None:
        self._image, self._mask, self._stages, self._device = image, mask, stages, device
        self._votes = LabelVotes(image.grid)
        self._voter = AtlasVoter(ImagePyramid.from_image(image, mask, device), self._votes)

    def register_atlas(self, atlas: Image, mask: Image | None, labels: Image) -> dict[str, Any]:
        """Register an atlas and add its votes, unless the verdict is "failed".

        Args:
            atlas: the single-channel atlas image.
            mask: its mask, if any.
            labels: its label map.

        Returns:
            The quality assessment of the registration.
        """
        pair = ImagePair(self._image, atlas, self._mask, mask, self._device)
        transform, records, _ = run_stages(pair, self._stages)
        assessment = assess_quality(pair, transform, self._stages, records)
        if assessment["verdict"] != "failed":
            self._add_votes(pair, transform, labels)
        return assessment

    def _add_votes(self, pair: ImagePair, transform: Transform, labels: Image) -> None:
        warped, coverage = pair.moving.sample_at(transform.map_positions(pair.fixed.grid.positions))
        is_monomodal = PairAnalysis(pair, transform).is_monomodal()
        self._voter.add_atlas(warped, coverage, self._votes.compute_label_fractions(labels, transform), is_monomodal)

    def fuse_labels(self) -> tuple[Image, Image]:
        """Smooth the votes and select the labels. No atlas can be added afterwards.

        Returns:
            The label map, and the selected label's fraction of the votes.
        """
        self._votes.smooth_votes(_VOTE_SIGMA)
        return self._votes.select_labels()
