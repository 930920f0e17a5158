"""Confidence intervals and paired significance tests of per-case scores."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import stats

CONFIDENCE_LEVEL = 0.95
SIGNIFICANCE_LEVEL = 0.05
RESAMPLE_COUNT = 9999
_BOOTSTRAP_SEED = 0
_MAX_BATCH_ELEMENTS = 2**22  # Of the resampled values that are in memory at once.


def compute_mean_interval(values: np.ndarray) -> tuple[float, float] | tuple[None, None]:
    """Compute a seeded percentile bootstrap interval of the mean.

    Args:
        values: (N,), one per case.

    Returns:
        The lower and the upper bound at `CONFIDENCE_LEVEL`; both None for fewer than two values.
    """
    if len(values) < 2:
        return None, None
    low, high = stats.bootstrap(
        (values,),
        np.mean,
        n_resamples=RESAMPLE_COUNT,
        batch=max(_MAX_BATCH_ELEMENTS // len(values), 1),
        confidence_level=CONFIDENCE_LEVEL,
        method="percentile",
        rng=np.random.default_rng(_BOOTSTRAP_SEED),
    ).confidence_interval
    return float(low), float(high)


def compute_wilcoxon_p_value(differences: np.ndarray) -> float:
    """Run the two-sided Wilcoxon signed-rank test, with SciPy's defaults, which discard zero differences.

    Args:
        differences: (N,), between the scores of two methods on the same cases.

    Returns:
        The p-value; 1 if fewer than two differences are non-zero.
    """
    return float(stats.wilcoxon(differences).pvalue) if np.count_nonzero(differences) > 1 else 1.0


def adjust_p_values(p_values: Sequence[float]) -> list[float]:
    """Apply Holm's step-down correction, which controls the family-wise error rate.

    Args:
        p_values: of one family of tests.

    Returns:
        The adjusted p-values, in the same order.
    """
    order = np.argsort(p_values, kind="stable")
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1).tolist()


def compute_min_case_count(test_count: int) -> int:
    """Compute how many cases a significant Wilcoxon test needs. The smallest p-value of N cases is 2 / 2**N.

    Args:
        test_count: the size of the family in Holm's correction.

    Returns:
        The smallest N at which an adjusted p-value can be under `SIGNIFICANCE_LEVEL`.
    """
    return math.floor(math.log2(2 * test_count / SIGNIFICANCE_LEVEL)) + 1
