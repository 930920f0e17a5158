"""Measure each similarity metric's capture range, and its error under noise, bias fields and partial overlap.

    python -m benchmarks.experiments.metrics [METRIC ...] [--trials N] [--plots DIRECTORY]

The PD slice of ../shared/data/registration2d/itk is rigidly transformed and degraded, then registered to the T1 slice.
Monomodal metrics also run with the PD slice as the fixed image. The rigid stage optimizes locally from one
initialization, with no search and no acceptance test, so that only the metric is measured. An error is the mean
distance from the ground truth over the head, in pixels, averaged over the trials.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy import ndimage

import transmorph as tm
from benchmarks.harness.datasets import DATA
from benchmarks.harness.tables import print_header, print_row
from transmorph.geometry.grid import apply_affine, create_affine_matrix
from transmorph.solvers.metrics import METRICS
from transmorph.stage import ImagePair

SLICE_DIRECTORY = DATA / "registration2d" / "itk"
MONOMODAL_METRICS = ("mse", "sad", "ncc", "robust-ncc", "lncc", "ssim")
CONDITIONS = {
    "clean": {},
    **{f"noise {sigma}": {"noise": sigma} for sigma in (10, 25, 50)},
    **{f"bias {fraction:.0%}": {"bias": fraction} for fraction in (0.4, 0.8)},
    **{f"overlap {fraction:.0%}": {"overlap": fraction} for fraction in (0.6, 0.35)},
}
OFFSETS = (-40, -20, -10, 10, 20, 40)
# The directions, as (rotation, x, y), along which the initialization is offset from the ground truth.
SWEEPS = {"rotation, degrees": (1, 0, 0), "translation, pixels per axis": (0, 1, -1), "both": (1, 1, 1)}
MAX_CAPTURE_ERROR_PIXELS = 1.0


def _create_rigid_matrix(degrees: float, x: float, y: float) -> np.ndarray:
    """Return a rotation about the origin, which is the slice centre, followed by a translation."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return create_affine_matrix(np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]), (x, y, 0))


class _DegradedPair:
    """Two slices that differ by a known rigid transform. Both are resampled, so that neither grid is favoured.

    Args:
        fixed: an (I, J, 1) image.
        moving: an image of the same shape, aligned with `fixed`.
        seed: determines the poses, the bias fields and the noise.
        noise: the standard deviation of the noise in both images, in grey levels out of 255.
        bias: the relative decrease of the gain from its peak to the farthest corner.
        overlap: the fraction of each image's rows that the other image also covers.
    """

    def __init__(
        self, fixed: np.ndarray, moving: np.ndarray, seed: int, noise: float = 0, bias: float = 0, overlap: float = 1
    ) -> None:
        rng = np.random.default_rng(seed)
        to_world = create_affine_matrix(offset=-(np.array(fixed.shape) - 1) / 2)
        poses = [_create_rigid_matrix(*rng.uniform(-4, 4, 3)) for _ in range(2)]
        self.true_matrix = np.linalg.inv(poses[1]) @ poses[0]
        self.points = apply_affine(np.linalg.inv(poses[0]) @ to_world, np.argwhere(moving > 40)[::50])
        row_count, images = fixed.shape[1], []
        crop_row_count = round(row_count / (2 - overlap))
        for values, pose, first_row in zip((fixed, moving), poses, (0, row_count - crop_row_count), strict=True):
            values = ndimage.affine_transform(values, np.linalg.inv(to_world) @ pose @ to_world, mode="nearest")
            # The gain is quadratic, with a different peak position in each image.
            peak_position = rng.uniform(0.1, 0.9, 3) * values.shape
            squared_distance = ((np.indices(values.shape).T - peak_position).T[:2] ** 2).sum(0)
            gain = 1 - bias * squared_distance / squared_distance.max()
            values = values * gain + rng.normal(0, noise, values.shape)
            crop = values[:, first_row : first_row + crop_row_count].astype(np.float32)
            images.append(tm.Image.from_array(crop, to_world @ create_affine_matrix(offset=(0, first_row, 0))))
        self.pair = ImagePair(*images)

    def measure_error(self, metric: str, offset: np.ndarray | None = None) -> float:
        """Register from the headers, or from the ground truth times the matrix `offset`. Return the error in pixels."""
        initial_transform = tm.Affine() if offset is None else tm.Affine(self.true_matrix @ offset)
        actual = tm.Linear("rigid", metric, search=False)(self.pair, initial_transform).transform.map_points(
            self.points
        )
        return float(np.linalg.norm(actual - apply_affine(self.true_matrix, self.points), axis=1).mean())


def _evaluate_metrics(metrics: list[str], trial_count: int) -> Iterator[tuple[str, list[float], np.ndarray, float]]:
    """Yield each row's name, its error per condition, its errors (sweep, offset) and its seconds per registration."""
    t1, pd = (tm.read_image(SLICE_DIRECTORY / name).numpy().astype(float) for name in ("t1.png", "pd.png"))
    monomodal = [name for name in metrics if name in MONOMODAL_METRICS]
    for fixed, names, suffix in ((t1, metrics, ""), (pd, monomodal, " (PD, PD)")):
        conditions = [
            [_DegradedPair(fixed, pd, seed, **options) for seed in range(trial_count)]
            for options in CONDITIONS.values()
        ]
        clean_pair = conditions[0][0]
        for name in names:
            sweep_errors = [
                [clean_pair.measure_error(name, _create_rigid_matrix(*(offset * direction))) for offset in OFFSETS]
                for direction in np.array(list(SWEEPS.values()))
            ]
            start = time.perf_counter()
            errors = [float(np.mean([pair.measure_error(name) for pair in trials])) for trials in conditions]
            seconds = (time.perf_counter() - start) / len(conditions) / trial_count
            yield name + suffix, errors, np.array(sweep_errors), seconds


def _compute_capture_range(errors: np.ndarray) -> int:
    """Return the largest offset up to which the initializations of both signs converge."""
    failures = [abs(offset) for offset, error in zip(OFFSETS, errors, strict=True) if error > MAX_CAPTURE_ERROR_PIXELS]
    return max((offset for offset in OFFSETS if 0 < offset < min(failures, default=np.inf)), default=0)


def _plot_heatmaps(rows: list[str], panels: dict[str, tuple[list[str], np.ndarray]], path: Path) -> None:
    """Plot one heatmap per panel. `panels` maps titles to column labels and errors of the shape (row, column)."""
    import PIL.Image
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure

    widths = [len(columns) for columns, _ in panels.values()]
    figure = Figure(figsize=(3 + 0.27 * sum(widths) + 1.5, 1.3 + 0.19 * len(rows)), layout="constrained", dpi=90)
    axes = figure.subplots(1, len(panels), sharey=True, width_ratios=widths)
    for ax, (title, (columns, errors)) in zip(axes, panels.items(), strict=True):
        heatmap = ax.imshow(errors, cmap="viridis_r", norm=LogNorm(0.02, 20, clip=True), aspect="auto")
        ax.set_xticks(range(len(columns)), columns, fontsize=8)
        ax.set_title(title, fontsize=9)
    axes[0].set_yticks(range(len(rows)), rows, fontsize=8)
    figure.colorbar(heatmap, ax=axes, label="error, pixels", aspect=40)
    figure.savefig(path)
    PIL.Image.open(path).convert("RGB").quantize(128).save(path, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("metrics", nargs="*", default=list(METRICS))
    parser.add_argument("--trials", type=int, default=2)
    parser.add_argument("--plots", type=Path, help="the directory for metrics_errors.png and metrics_capture.png")
    args = parser.parse_args()
    print_header("Metric", *CONDITIONS, "rotation", "translation", "both", "seconds")
    results = []
    for name, errors, sweep_errors, seconds in _evaluate_metrics(args.metrics, args.trials):
        cells = (f"{error:.2f}" if error < 10 else f"{error:.0f}" for error in errors)
        print_row(name, *cells, *map(_compute_capture_range, sweep_errors), f"{seconds:.2f}")
        results.append((name, errors, sweep_errors))
    if args.plots:
        names, errors, sweep_errors = map(np.array, zip(*results, strict=True))
        panels = {}
        for prefix, title in (("noise", "noise, grey levels"), ("bias", "bias field"), ("overlap", "overlap")):
            columns = {i: name.split()[1] for i, name in enumerate(CONDITIONS) if name.startswith(prefix)}
            panels[title] = (["all" if prefix == "overlap" else "0", *columns.values()], errors[:, [0, *columns]])
        _plot_heatmaps(list(names), panels, args.plots / "metrics_errors.png")
        panels = {title: (list(map(str, OFFSETS)), sweep_errors[:, i]) for i, title in enumerate(SWEEPS)}
        _plot_heatmaps(list(names), panels, args.plots / "metrics_capture.png")


if __name__ == "__main__":
    main()
