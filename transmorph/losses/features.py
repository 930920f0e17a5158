"""A loss that makes an encoder's features independent of the contrast."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional


class FeatureConsistency(nn.Module):
    """1 minus the correlation of two feature pyramids of one image. The reference gets no gradient.

    A squared difference would shrink the features toward their mean, and with them the reference of later steps.
    """

    def forward(self, features: Sequence[Tensor], reference_features: Sequence[Tensor]) -> Tensor:
        """Compute the loss, averaged over the batch and the levels.

        Args:
            features: (B, C, *S) per level, of the image in one contrast.
            reference_features: the same shapes, of the image in another contrast.

        Returns:
            A scalar from 0 (best) to 2.
        """
        correlations = [
            functional.cosine_similarity(_center_channels(level), _center_channels(reference.detach()))
            for level, reference in zip(features, reference_features, strict=True)
        ]
        return 1 - torch.stack(correlations).mean()


def _center_channels(features: Tensor) -> Tensor:
    features = features.flatten(2)
    return (features - features.mean(2, keepdim=True)).flatten(1)
