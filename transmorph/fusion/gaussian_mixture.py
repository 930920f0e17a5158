"""Zero-mean mixtures of a narrow and a wide Gaussian, fitted by EM in every 5x5 window of a plane.

`narrow` and `wide` are the two variances, and `count` is the narrow component's expected number of the 25 samples.
"""

import numpy as np
import torch
from numba import float32
from torch import Tensor
from torch.nn.functional import pad

from transmorph.ops.kernels import can_use_kernels, compile_helper, compile_kernel

Array = np.ndarray
_EM_TOLERANCE = 1e-4  # A fit has converged when both standard deviations change by less than this.
_MAX_ITERATIONS = 200
_MIN_VARIANCE = 1e-12  # Added to every squared sample, so that no component collapses on zeros.
_NARROW_RATIO, _WIDE_RATIO = 0.25, 1.75  # The initial variances, relative to the window's mean square.
_MIN_COUNT = 1e-6  # Samples per component.
_MAX_EXPONENT = 64.0  # Avoids float32 overflow. Above it, a sample belongs entirely to the wide component.
_TASK_ROWS = 64
_SLOT_COUNT = 200  # Windows per vectorized batch, so that their samples fit the L1 cache.


def has_larger_variance(first: Tensor, second: Tensor) -> Tensor:
    """Compare the variances of the wide components of two stacks' local mixtures.

    Args:
        first: (N, H, W) coefficients.
        second: (N, H, W) coefficients.

    Returns:
        (N, H, W) boolean: True where the variance of `first` is at least that of `second`.
    """
    shape = first.shape
    first, second = (pad(bands, (2,) * 4, mode="replicate").square_().add_(_MIN_VARIANCE) for bands in (first, second))
    if not can_use_kernels(first, second):
        pairs = zip(first, second, strict=True)
        return torch.stack([_fit_wide_variance(plane) >= _fit_wide_variance(other) for plane, other in pairs])
    is_larger = torch.empty(shape, dtype=torch.bool)
    _compare_variances(shape[0] * -(-shape[1] // _TASK_ROWS), first.contiguous(), second.contiguous(), is_larger)
    return is_larger


def _fit_wide_variance(squares: Tensor) -> Tensor:
    """The reference implementation: map padded squares (H + 4, W + 4) to the wide variances (H, W)."""
    samples = squares.unfold(0, 5, 1).unfold(1, 5, 1).flatten(2)
    total = samples.sum(-1)
    narrow, wide, count = _NARROW_RATIO / 25 * total, _WIDE_RATIO / 25 * total, torch.full_like(total, 12.5)
    is_active = torch.ones_like(total, dtype=torch.bool)
    for _ in range(_MAX_ITERATIONS):
        odds = (count / (25 - count).clamp(min=_MIN_COUNT) * (wide / narrow).sqrt())[..., None]
        exponents = (samples * (0.5 / narrow - 0.5 / wide)[..., None]).clamp(0, _MAX_EXPONENT)
        responsibility = odds / (odds + exponents.exp())
        count, narrow_sum = responsibility.sum(-1).clamp(min=_MIN_COUNT), (responsibility * samples).sum(-1)
        wide_count = (25 - count).clamp(min=_MIN_COUNT)
        variances = torch.stack((narrow_sum / count, (total - narrow_sum) / wide_count)).clamp(min=_MIN_VARIANCE)
        change = (variances.sqrt() - torch.stack((narrow, wide)).sqrt()).abs().amax(0)
        narrow, wide = variances[0], torch.where(is_active, variances[1], wide)
        is_active &= change >= _EM_TOLERANCE
        if not is_active.any():
            break
    return wide


@compile_helper
def _compute_variance_bounds(squares: Array, mean: Array, maximum: Array) -> None:
    """Write each window's mean and maximum at the flat index of its top left corner, by a separable 5-tap filter."""
    width, flat_squares = squares.shape[1], squares.ravel()
    length = len(flat_squares) - 4 * width
    sums, maxima = np.empty(length, np.float32), np.empty(length, np.float32)
    passes = (flat_squares, width, 1.0, sums, maxima), (sums, 1, 1 / 25, mean, maximum)
    for source, step, scale, sum_output, max_output in passes:
        tap0, tap1, tap2, tap3, tap4 = source, source[step:], source[2 * step :], source[3 * step :], source[4 * step :]
        for i in range(len(tap4)):
            sum_output[i] = (tap0[i] + tap1[i] + tap2[i] + tap3[i] + tap4[i]) * float32(scale)
        source = flat_squares if step > 1 else maxima
        tap0, tap1, tap2, tap3, tap4 = source, source[step:], source[2 * step :], source[3 * step :], source[4 * step :]
        for i in range(len(tap4)):
            max_output[i] = max(max(max(tap0[i], tap1[i]), max(tap2[i], tap3[i])), tap4[i])


@compile_helper
def _run_em_iteration(samples: Array, state: Array, scratch: Array, active_count: int) -> None:
    """Update the first `active_count` slots, and write the change in their standard deviations to `scratch[0]`.

    `samples` (25, slots) holds squared coefficients. The rows of `state` are the sum of the samples, `narrow`, `wide`,
    `count` and the iteration number.
    """
    total, narrow, wide, count = state[0], state[1], state[2], state[3]
    odds, exponent_scale, narrow_sum = scratch[0], scratch[1], scratch[2]
    one, sample_count, min_count = float32(1), float32(25), float32(_MIN_COUNT)
    for j in range(active_count):
        odds[j] = count[j] / max(sample_count - count[j], min_count) * np.sqrt(wide[j] / narrow[j])
    for j in range(active_count):
        exponent_scale[j] = max(one / narrow[j] - one / wide[j], float32(0)) * float32(0.5 / 64)
    count[:active_count] = 0
    narrow_sum[:active_count] = 0
    for sample in range(25):
        row = samples[sample]
        for j in range(active_count):
            # e = exp(64 y), as a Taylor series squared six times: a call to exp would prevent vectorization.
            y = min(row[j] * exponent_scale[j], float32(_MAX_EXPONENT / 64))
            e = one + y * (one + y * (float32(1 / 2) + y * (float32(1 / 6) + y * float32(1 / 24))))
            for _ in range(6):
                e *= e
            responsibility = odds[j] / (odds[j] + e)
            count[j] += responsibility
            narrow_sum[j] += responsibility * row[j]
    for j in range(active_count):
        count[j] = max(count[j], min_count)
        new_narrow = max(narrow_sum[j] / count[j], float32(_MIN_VARIANCE))
        new_wide = max((total[j] - narrow_sum[j]) / max(sample_count - count[j], min_count), float32(_MIN_VARIANCE))
        odds[j] = max(abs(np.sqrt(new_narrow) - np.sqrt(narrow[j])), abs(np.sqrt(new_wide) - np.sqrt(wide[j])))
        narrow[j], wide[j] = new_narrow, new_wide


@compile_helper
def _fit_windows(squares: Array, corners: Array, low: Array, high: Array) -> None:
    """Set `low` and `high` to the fitted wide variance at `corners`. A converged window's slot is reused."""
    width, flat_squares = np.uint64(squares.shape[1]), squares.ravel()
    samples, state = np.empty((25, _SLOT_COUNT), np.float32), np.empty((5, _SLOT_COUNT), np.float32)
    scratch, slot_corners = np.empty((3, _SLOT_COUNT), np.float32), np.empty(_SLOT_COUNT, np.uint64)
    active_count, next_window = min(len(corners), _SLOT_COUNT), 0
    free_slots, free_count = np.arange(_SLOT_COUNT), active_count
    while active_count:
        # Descending order ensures that a window moved into a free slot is still active.
        for k in range(free_count - 1, -1, -1):
            j = np.uint64(free_slots[k])
            if next_window < len(corners):
                slot_corners[j] = corner = np.uint64(corners[next_window])
                next_window += 1
                for i in range(5):
                    for column in range(5):
                        samples[5 * i + column, j] = flat_squares[corner + np.uint64(i) * width + np.uint64(column)]
                mean = low[corner]
                state[0, j], state[1, j], state[2, j] = float32(25) * mean, _NARROW_RATIO * mean, _WIDE_RATIO * mean
                state[3, j], state[4, j] = 12.5, 0
            else:
                active_count -= 1
                slot_corners[j] = slot_corners[active_count]
                for i in range(25):
                    samples[i, j] = samples[i, active_count]
                for i in range(5):
                    state[i, j] = state[i, active_count]
        _run_em_iteration(samples, state, scratch, active_count)
        free_count = 0
        for slot in range(active_count):  # Branchless, since convergence is unpredictable.
            state[4, slot] += 1
            free_slots[free_count] = slot
            free_count += (scratch[0, slot] < _EM_TOLERANCE) | (state[4, slot] >= _MAX_ITERATIONS)
        for slot in free_slots[:free_count]:
            low[slot_corners[slot]] = high[slot_corners[slot]] = state[2, slot]


@compile_helper
def _compare_row_variances(first: Array, second: Array, is_larger: Array) -> None:
    # The wide variance lies between the window's mean square and its maximum square. Only windows where the two
    # images' intervals overlap need a fit, and fitting the first image often makes the second fit unnecessary.
    (height, width), stride = is_larger.shape, first.shape[1]
    low, high = np.empty((2, height * stride), np.float32), np.empty((2, height * stride), np.float32)
    _compute_variance_bounds(first, low[0], high[0])
    _compute_variance_bounds(second, low[1], high[1])
    corners = np.empty(height * width + 1, np.int64)
    for image_index in range(2):
        corner_count = 0
        for row in range(height):
            for corner in range(row * stride, row * stride + width):
                corners[corner_count] = corner
                corner_count += (low[0, corner] < high[1, corner]) & (low[1, corner] <= high[0, corner])
        _fit_windows(second if image_index else first, corners[:corner_count], low[image_index], high[image_index])
    for row in range(height):
        first_low, second_high, output = low[0, row * stride :], high[1, row * stride :], is_larger[row]
        for column in range(width):
            output[column] = first_low[column] >= second_high[column]


@compile_kernel
def _compare_variances(task: int, first: Array, second: Array, output: Array) -> None:
    plane, block = divmod(task, -(-output.shape[1] // _TASK_ROWS))
    start, stop = block * _TASK_ROWS, (block + 1) * _TASK_ROWS
    _compare_row_variances(first[plane, start : stop + 4], second[plane, start : stop + 4], output[plane, start:stop])
