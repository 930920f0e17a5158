"""The statistics of `compare`, against SciPy and closed forms."""

import numpy as np
import pytest
from scipy import stats

from transmorph.evaluation.comparison import UNREGISTERED, CaseScores, Comparison, ScoreKey
from transmorph.evaluation.statistics import (
    adjust_p_values,
    compute_mean_interval,
    compute_min_case_count,
    compute_wilcoxon_p_value,
)

DICE, LIVER, SPLEEN = ScoreKey("dice"), ScoreKey("dice", "liver"), ScoreKey("dice", "spleen")


def create_scores(samples):
    """Convert arrays by key and method to scores by case and method. NaN is an undefined score."""
    methods, case_count = list(samples[DICE]), len(samples[DICE]["a"])
    return {
        str(index): {UNREGISTERED: CaseScores()}
        | {
            method: CaseScores({key: value for key in samples if np.isfinite(value := samples[key][method][index])})
            for method in methods
        }
        for index in range(case_count)
    }


@pytest.fixture
def samples():
    rng = np.random.default_rng(0)
    offsets = {"a": 0, "b": -0.02, "c": 0.004}
    return {key: {name: rng.normal(0.8 + offsets[name], 0.02, 20) for name in offsets} for key in (DICE, LIVER, SPLEEN)}


def test_statistics_agree_with_scipy(samples):
    comparison = Comparison.from_scores(list("abc"), create_scores(samples), ["liver", "spleen"])
    for family in ([DICE], [LIVER, SPLEEN]):
        tests = [(key, method) for key in family for method in "bc"]
        p_values = [stats.wilcoxon(samples[key][method], samples[key]["a"]).pvalue for key, method in tests]
        for (key, method), p_value in zip(tests, p_values, strict=True):
            actual, values, reference = comparison.summaries[key][method], samples[key][method], samples[key]["a"]
            assert (actual.mean, actual.sd, actual.p_value) == pytest.approx(
                (values.mean(), stats.tstd(values), p_value)
            )
            # Holm's definition: the largest of the smaller p-values, each times the number of tests that remain.
            expected = max(p * sum(other >= p for other in p_values) for p in p_values if p <= p_value)
            assert actual.p_holm == pytest.approx(min(expected, 1))
            interval = stats.bootstrap(
                (values, reference), lambda x, y, axis: (x - y).mean(axis), paired=True, method="percentile", rng=1
            ).confidence_interval
            assert (actual.difference_ci_low, actual.difference_ci_high) == pytest.approx(interval, abs=1e-3)
    assert comparison.summaries[DICE]["a"].p_value is None
    means = np.mean(list(samples[DICE].values()), 0)
    assert means[int(comparison.select_median_case())] == np.sort(means)[9]


def test_missing_results_and_undefined_scores_keep_samples_paired(samples):
    samples[LIVER]["c"][4] = np.nan
    scores = create_scores(samples)
    scores["0"]["b"] = CaseScores(error="absent")
    comparison = Comparison.from_scores(list("abc"), scores, ["liver", "spleen"])
    assert comparison.missing_results == [("0", "b", "absent")]
    for method in "abc":
        np.testing.assert_array_equal(comparison.samples[DICE][method], samples[DICE][method][1:])
        np.testing.assert_array_equal(comparison.samples[LIVER][method], np.delete(samples[LIVER][method], [0, 4]))


def test_closed_forms():
    assert adjust_p_values([0.01, 0.04, 0.03, 0.005, 0.9]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.9])
    assert adjust_p_values([0.6, 0.7]) == [1, 1]
    assert compute_wilcoxon_p_value(np.arange(1.0, 7)) == pytest.approx(2 / 2**6)
    assert compute_wilcoxon_p_value(np.zeros(8)) == 1
    values = np.random.default_rng(0).normal(size=200)
    expected = stats.norm.interval(0.95, values.mean(), stats.sem(values))
    assert compute_mean_interval(values) == pytest.approx(expected, abs=0.01)
    assert compute_mean_interval(np.ones(5)) == (1, 1)
    assert compute_mean_interval(np.ones(1)) == (None, None)


@pytest.mark.parametrize("test_count", [1, 2, 4, 70])
def test_min_case_count_is_where_a_unanimous_difference_becomes_significant(test_count):
    case_count = compute_min_case_count(test_count)
    too_few, enough = (stats.wilcoxon(np.arange(1, count + 1)).pvalue for count in (case_count - 1, case_count))
    assert enough * test_count < 0.05 <= too_few * test_count
