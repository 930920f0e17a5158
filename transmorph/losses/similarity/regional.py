"""Information measures computed per region, so that the intensity relationship may vary across the image."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from transmorph.errors import InputError
from transmorph.losses.base import MIN_TOTAL_WEIGHT, scale_to_unit_range
from transmorph.losses.similarity.histogram_correlation import CorrelationRatio
from transmorph.losses.similarity.information import (
    BIN_DIMS,
    HistogramSimilarity,
    InformationMeasure,
    MutualInformation,
    NormalisedMutualInformation,
)
from transmorph.ops.histogram import ParzenWindow, compute_joint_histogram, evaluate_cubic_window
from transmorph.runtime.precision import disable_autocast

# Per voxel of a cell's edge. More bins would be empty, and the histograms would use far more memory than the image.
_MAX_BINS_PER_CELL_VOXEL = 8


class _RegionalSimilarity(HistogramSimilarity):
    """The mean of an information measure over regions, weighted by each region's total voxel weight.

    Each voxel is binned once, into its cell's histogram. A region's histogram is a weighted sum of cell histograms.

    Args:
        cell: the edge length of a cell, in voxels. The centres of overlapping regions are two cells apart.
        bins, parzen, epsilon, intensity_range: as for `HistogramSimilarity`. All regions use the same bins.
    """

    measure_class: type[InformationMeasure] = MutualInformation
    regions_overlap = True
    includes_padding = False

    def __init__(
        self,
        cell: int = 8,
        bins: int = 16,
        parzen: ParzenWindow = "bspline",
        epsilon: float = 1e-10,
        intensity_range: tuple[float, float] | None = None,
    ) -> None:
        super().__init__(bins, parzen, epsilon, intensity_range)
        if not isinstance(cell, int) or cell < 2:
            raise InputError(f"cell must be an integer of at least 2 voxels, not {cell}.")
        if bins > (max_bins := _MAX_BINS_PER_CELL_VOXEL * cell):
            raise InputError(f"cell={cell} allows at most {max_bins} bins, not {bins}. Reduce bins or increase cell.")
        self.cell, self.region_measure = cell, self.measure_class(bins, epsilon=epsilon)

    def evaluate_window(self, distance: Tensor) -> Tensor:
        """Evaluate the spatial window that weights the cells of a region.

        Args:
            distance: from a cell's centre to the region's centre along one axis, in units of the region spacing.

        Returns:
            Non-negative weights of the same shape.
        """
        raise NotImplementedError

    def measure(self, fixed: Tensor, warped: Tensor, weight: Tensor | None) -> Tensor:
        fixed = self._split_cells(scale_to_unit_range(fixed, weight, self.intensity_range))
        shape, warped = warped.shape[2:], self._split_cells(scale_to_unit_range(warped, weight, self.intensity_range))
        weight = self._split_cells(warped.new_ones(1, 1, *shape) if weight is None else weight, self.includes_padding)
        fixed_rows, warped_rows, weight_rows = (x.expand_as(warped).flatten(0, -2) for x in (fixed, warped, weight))
        counts = compute_joint_histogram(fixed_rows, warped_rows, weight_rows, self.bins, self.parzen)
        counts = counts.view(-1, *warped.shape[2:5], self.bins, self.bins)
        if self.regions_overlap:
            counts = self._sum_regions(counts)
        totals = counts.sum(BIN_DIMS).flatten(1)
        weighted_sum = (self.region_measure.measure_histogram(counts).flatten(1) * totals).sum(1)
        return (weighted_sum / totals.sum(1).clamp(min=MIN_TOTAL_WEIGHT)).view(len(warped), -1).mean(1)

    def _split_cells(self, volume: Tensor, padding_value: float = 0.0) -> Tensor:
        """Pad (B, C, I, J, K) symmetrically and reshape it to (B, C, *cell counts, voxels per cell)."""
        shape = volume.shape[2:]
        sizes = [self.cell if length > 1 and self.includes_padding else min(self.cell, length) for length in shape]
        totals = [-length % size for length, size in zip(shape, sizes, strict=True)]
        padding = [amount for total in reversed(totals) for amount in (total // 2, total - total // 2)]
        volume = functional.pad(volume, padding, value=float(padding_value))
        axes = [n for length, size in zip(volume.shape[2:], sizes, strict=True) for n in (length // size, size)]
        return volume.reshape(*volume.shape[:2], *axes).permute(0, 1, 2, 4, 6, 3, 5, 7).flatten(5)

    def _sum_regions(self, counts: Tensor) -> Tensor:
        """Combine cell histograms (B * C, *cell counts, bins, bins) into region histograms, one axis at a time."""
        for axis in (1, 2, 3):
            if (cell_count := counts.shape[axis]) == 1:
                continue
            region_count = math.ceil(cell_count / 2) + 1  # The region centres span the whole axis.
            cell_centers, region_centers = (
                torch.arange(count, device=counts.device, dtype=counts.dtype) - (count - 1) / 2
                for count in (cell_count, region_count)
            )
            weights = self.evaluate_window((cell_centers / 2 - region_centers[:, None]).abs())
            shape = (*counts.shape[:axis], region_count, *counts.shape[axis + 1 :])
            with disable_autocast(counts):
                counts = (weights / weights.sum(0)) @ counts.reshape(counts.shape[:axis].numel(), cell_count, -1)
            counts = counts.view(shape)
        return counts


class LocalMutualInformation(_RegionalSimilarity):
    """The negative mean mutual information of non-overlapping cells, from -log(bins) to 0."""

    regions_overlap = False

    @classmethod
    def paper(cls) -> "LocalMutualInformation":
        """Create the TransMorph paper's variant, for images in [0, 1]. It counts the zero padding of border cells."""
        loss = cls(cell=5, bins=32, parzen="gaussian", epsilon=1e-6, intensity_range=(0, 1))
        loss.includes_padding = True
        return loss


class RegionalMutualInformation(_RegionalSimilarity):
    """The negative mean mutual information of half-overlapping boxes, four cells wide (Studholme et al., 2006)."""

    def evaluate_window(self, distance: Tensor) -> Tensor:
        return (2.5 - 2 * distance).clamp(0, 1)  # The fraction of the cell inside the box.


class ConditionalMutualInformation(_RegionalSimilarity):
    """The negative mutual information conditioned on position, with cubic B-spline windows (Loeckx et al., 2010)."""

    def evaluate_window(self, distance: Tensor) -> Tensor:
        return evaluate_cubic_window(distance)


class SpatialMutualInformation(_RegionalSimilarity):
    """Spatially encoded mutual information (Zhuang et al., 2011), from -1 to 0.

    It is the mean of 1 - NMI in Gaussian windows with a sigma of one cell.
    """

    measure_class = NormalisedMutualInformation

    def evaluate_window(self, distance: Tensor) -> Tensor:
        return torch.exp(-2 * distance.square()) * (distance < 2)


class ConditionalCorrelationRatio(_RegionalSimilarity):
    """The negative mean correlation ratio in cubic B-spline windows, from -1 (best) to 0."""

    measure_class = CorrelationRatio

    def evaluate_window(self, distance: Tensor) -> Tensor:
        return evaluate_cubic_window(distance)
