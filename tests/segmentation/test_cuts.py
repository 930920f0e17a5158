import numpy as np
import pytest
from scipy import stats

from tests.helpers.segmentation import compute_dice, create_ball, create_noise, create_segmentation_input
from transmorph.segmentation import strokes
from transmorph.segmentation.box import segment_box
from transmorph.segmentation.graph import VoxelGraph
from transmorph.segmentation.mixture import GaussianMixture, cluster_by_bisection
from transmorph.segmentation.strokes import StrokeSegmenter
from transmorph.segmentation.textons import compute_fisher_scores

DISC = create_ball((1, 90, 120), (0, 42, 55), 26)


def create_seeds():
    seeds = np.zeros(DISC.shape, np.uint8)
    seeds[0, 41:44, 40:70], seeds[0, 4:7, 10:110], seeds[0, 10:85, 108:111] = 1, 2, 2
    return seeds


def test_gaussian_mixture_recovers_components_and_matches_scipy_density():
    rng = np.random.default_rng(0)
    colors = np.hstack([rng.normal(0.2, 0.05, (3, 3000)), rng.normal(0.7, 0.08, (3, 1000))])
    mixture = GaussianMixture.fit(colors, max_components=2, iterations=5)
    np.testing.assert_allclose(np.sort(mixture.weights), (0.25, 0.75), atol=0.005)
    np.testing.assert_allclose(np.sort(mixture.means[:, 0]), (0.2, 0.7), atol=0.01)
    components = zip(mixture.weights, mixture.means, mixture.covariances, strict=True)
    density = sum(
        weight * stats.multivariate_normal(mean, covariance).pdf(colors.T) for weight, mean, covariance in components
    )
    np.testing.assert_allclose(mixture.compute_log_density(colors), np.log(density), atol=1e-4)


def test_cluster_by_bisection_splits_leaf_of_largest_variance():
    labels = cluster_by_bisection(np.array([[0, 0.1, 10, 11, 14, 15]]), 3)
    assert len(set(labels)) == 3
    assert (labels[::2] == labels[1::2]).all()


def test_compute_fisher_scores_normalizes_by_variance():
    scores = compute_fisher_scores(np.array([[0.0, 0.0], [-9, 9]]), np.array([[1.0, 1.0], [-4, 14]]))
    assert scores[0] > 100 * scores[1]


def test_voxel_graph_fixed_labels_match_infinite_log_odds():
    image, rng = create_segmentation_input(DISC + create_noise(DISC.shape, 0.3)), np.random.default_rng(1)
    log_odds, free_mask = rng.normal(0, 3, DISC.shape), rng.random(DISC.shape) < 0.8
    expected = VoxelGraph(image, 2).compute_min_cut(
        np.where(free_mask, log_odds, np.where(DISC, np.inf, -np.inf)).ravel()
    )
    np.testing.assert_array_equal(VoxelGraph(image, 2, free_mask, DISC).compute_min_cut(log_odds[free_mask]), expected)


@pytest.mark.parametrize(("thickness", "is_foreground"), [(1, True), (8, False)])
def test_voxel_graph_coupling_decreases_with_slice_thickness(thickness, is_foreground):
    values = np.zeros((3, 8, 8))
    values[:, 0, 0] = 1
    log_odds = np.full(values.shape, 9.0)
    log_odds[1] = -1
    graph = VoxelGraph(create_segmentation_input(values, (thickness, 1, 1)), smoothness=1)
    assert graph.compute_min_cut(log_odds.ravel())[1, 4, 4] == is_foreground


@pytest.mark.parametrize("pattern", ["noisy", "stripes"])
def test_stroke_segmenter_separates_classes_with_overlapping_intensities(pattern):
    _, y, x = np.indices(DISC.shape)
    stripes = np.where(DISC, np.sin(1.3 * x), np.sin(1.3 * y)) + create_noise(DISC.shape, 0.2)
    values = stripes if pattern == "stripes" else DISC + create_noise(DISC.shape, 0.6)
    assert compute_dice(StrokeSegmenter(create_segmentation_input(values)).compute_mask(create_seeds()), DISC) > 0.92


def test_stroke_segmenter_reuses_flow_after_added_stroke():
    second_disc = create_ball(DISC.shape, (0, 75, 18), 10)
    image = create_segmentation_input((DISC | second_disc) + create_noise(DISC.shape, 0.25))
    segmenter, seeds = StrokeSegmenter(image), create_seeds()
    assert compute_dice(segmenter.compute_mask(seeds), DISC) > 0.98
    flow = segmenter._solver._graph.flow
    initial_path_count = flow.augmenting_path_count
    seeds[0, 74:77, 14:22] = 1
    assert compute_dice(segmenter.compute_mask(seeds), DISC | second_disc) > 0.98
    assert segmenter._solver._graph.flow is flow
    assert flow.augmenting_path_count < initial_path_count / 2


def test_stroke_segmenter_segments_volume_from_one_slice():
    expected = create_ball((14, 44, 48), (7, 20, 25), 14, (3, 1, 1))
    seeds = np.zeros(expected.shape, np.uint8)
    seeds[7, 20, 18:32], seeds[7, 2, 4:44], seeds[7, 41, 4:44] = 1, 2, 2
    image = create_segmentation_input(expected + create_noise(expected.shape, 0.2), spacing=(3, 1, 1))
    assert compute_dice(StrokeSegmenter(image).compute_mask(seeds), expected) > 0.95


def test_stroke_segmenter_expands_region_to_cover_object(monkeypatch):
    monkeypatch.setattr(strokes, "_MAX_GRAPH_VOXELS", 4000)
    expected = np.zeros((1, 100, 200), bool)
    expected[0, 40:61, 11:180] = True
    seeds = np.zeros(expected.shape, np.uint8)
    seeds[0, 50, 20:40], seeds[0, 30, 20:40] = 1, 2
    image = create_segmentation_input(expected + create_noise(expected.shape, 0.05))
    assert compute_dice(StrokeSegmenter(image).compute_mask(seeds), expected) > 0.995


@pytest.mark.parametrize("shape", [(1, 90, 120), (1, 400, 300), (30, 40, 50)])
@pytest.mark.parametrize(("sigma", "min_dice"), [(0, 0.99), (0.4, 0.87)])
def test_segment_box_segments_object_within_box(shape, sigma, min_dice):
    radius = min(length for length in shape if length > 1) // 3
    expected = create_ball(shape, np.array(shape) // 2, radius)
    box = tuple(slice(max(length // 2 - radius - 3, 0), min(length // 2 + radius + 4, length)) for length in shape)
    values = expected + create_noise(shape, sigma)
    values[:, :3, :3] = 1
    mask = segment_box(create_segmentation_input(values), box)
    assert compute_dice(mask, expected) > min_dice
    assert mask.sum() == mask[box].sum()


def test_segment_box_uses_border_as_background_for_full_box():
    mask = segment_box(
        create_segmentation_input(DISC + create_noise(DISC.shape, 0.05)),
        tuple(slice(0, length) for length in DISC.shape),
    )
    assert compute_dice(mask, DISC) > 0.98
