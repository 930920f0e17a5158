"""Similarities, `loss(fixed, warped, mask=None)`, and regularizers of displacement fields. Lower is better."""

from transmorph.losses.base import Regulariser, Similarity
from transmorph.losses.dice import Dice
from transmorph.losses.landmarks import LandmarkDistance
from transmorph.losses.regularization import Bending, Diffusion, InverseConsistency, JacobianPenalty, TotalVariation
from transmorph.losses.similarity.correlation import NCC, LocalNCC
from transmorph.losses.similarity.difference import MSE, SAD
from transmorph.losses.similarity.divergence import AlphaMutualInformation, JensenArimoto, JensenRenyi, JensenTsallis
from transmorph.losses.similarity.gradient import GradientMutualInformation, NormalisedGradientFields
from transmorph.losses.similarity.histogram_correlation import CorrelationRatio, RobustNCC
from transmorph.losses.similarity.information import (
    CCRE,
    EntropyCorrelation,
    InformationMeasure,
    MutualInformation,
    NormalisedMutualInformation,
)
from transmorph.losses.similarity.knn_graph import NeighbourGraph
from transmorph.losses.similarity.mind import MIND
from transmorph.losses.similarity.regional import (
    ConditionalCorrelationRatio,
    ConditionalMutualInformation,
    LocalMutualInformation,
    RegionalMutualInformation,
    SpatialMutualInformation,
)
from transmorph.losses.similarity.ssim import SSIM
from transmorph.losses.weighted import Weighted

__all__ = [
    "CCRE",
    "MIND",
    "MSE",
    "NCC",
    "SAD",
    "SSIM",
    "AlphaMutualInformation",
    "Bending",
    "ConditionalCorrelationRatio",
    "ConditionalMutualInformation",
    "CorrelationRatio",
    "Dice",
    "Diffusion",
    "EntropyCorrelation",
    "GradientMutualInformation",
    "InformationMeasure",
    "InverseConsistency",
    "JacobianPenalty",
    "JensenArimoto",
    "JensenRenyi",
    "JensenTsallis",
    "LandmarkDistance",
    "LocalMutualInformation",
    "LocalNCC",
    "MutualInformation",
    "NeighbourGraph",
    "NormalisedGradientFields",
    "NormalisedMutualInformation",
    "RegionalMutualInformation",
    "Regulariser",
    "RobustNCC",
    "Similarity",
    "SpatialMutualInformation",
    "TotalVariation",
    "Weighted",
]
