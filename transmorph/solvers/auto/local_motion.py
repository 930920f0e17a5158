"""Detection of the regions in which a deformation is clearly better than a stiffer transform.

Motion of one region, such as the distortion of an EPI, has no significant effect on the total `EdgeAgreement`. It
misaligns the texture there, though, and the deformation realigns it. A deformation that only matches two different
outlines, as between a PET and an MR, does not.
"""

from torch import Tensor
from torch.nn import functional

from transmorph.geometry.grid import Grid
from transmorph.geometry.transform import DisplacementFieldTransform, Transform
from transmorph.ops.filter import smooth_gaussian
from transmorph.ops.resize import resize_antialiased
from transmorph.runtime.device import copy_to_device, copy_to_host
from transmorph.solvers.auto.agreement import get_texture_evaluator
from transmorph.stage import ImagePair

# Gaussian sigmas in voxels of the level, by number of dimensions. A window in a slice must be wider for as many edges.
_PROBE_SIGMAS = {2: 6.0, 3: 2.0}  # Of the low-pass filter that keeps the deformation from fitting single edges.
_WINDOW_SIGMAS = {2: 10.0, 3: 4.0}
_PRIOR_WEIGHT = 0.15  # Mean edge weight. It shrinks the agreement of windows with few edges.
# The gain in agreement over the remaining misfit. A region needs the first at its peak, and extends to the second.
_MIN_PEAK_GAIN, _MIN_GAIN = 0.3, 0.08
_MIN_PEAK_AGREEMENT = 0.33  # A deformation between unrelated textures stays below it.


def detect_local_motion(
    pair: ImagePair, initial_transform: Transform, stiff: Transform, displacement: Tensor, grid: Grid
) -> Tensor | None:
    """Find the regions in which a deformation aligns the texture clearly better than `stiff`.

    Args:
        pair: the images.
        initial_transform: the transform that is applied after `displacement`.
        stiff: the fixed-to-moving transform to compare with.
        displacement: the deformation (1, 3, *grid.shape), in voxels.
        grid: a grid with the extent of the fixed image.

    Returns:
        A smooth weight (1, 1, *grid.shape) that is 1 in those regions and 0 far from them; None if there is none.
    """
    from scipy import ndimage  # SciPy is slow to import.

    evaluator = get_texture_evaluator(pair, initial_transform)
    low_pass = smooth_gaussian(displacement, _PROBE_SIGMAS[grid.ndim] * evaluator.spacing_mm / grid.spacing)
    probe = DisplacementFieldTransform.from_displacement(low_pass, grid).then(initial_transform)
    window_mm = _WINDOW_SIGMAS[grid.ndim] * evaluator.spacing_mm
    window_grid = evaluator.grid.coarsened(window_mm / 2)
    window_sigmas = window_mm / window_grid.spacing

    def compute_local_agreement(transform: Transform) -> Tensor:
        terms = functional.interpolate(evaluator.compute_terms(transform)[None], window_grid.shape, mode="area")
        alignment, weight = smooth_gaussian(terms, window_sigmas)[0]
        return alignment / (weight + _PRIOR_WEIGHT)

    before, after = compute_local_agreement(stiff), compute_local_agreement(probe)
    gain, agreement = (values.numpy() for values in copy_to_host((after - before) / (1 - after), after))
    peaks = (gain >= _MIN_PEAK_GAIN) & (agreement >= _MIN_PEAK_AGREEMENT)
    regions = ndimage.binary_propagation(peaks, mask=gain >= _MIN_GAIN)
    if not regions.any():
        return None
    mask = copy_to_device(regions[None, None], displacement.device, displacement.dtype)
    # The smoothed mask is 0.5 at the boundary, so the weight starts to fall there.
    return resize_antialiased((2 * smooth_gaussian(mask, window_sigmas)).clamp(max=1), grid.shape)
