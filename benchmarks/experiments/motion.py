"""Recover known rigid motion from a noisy EPI series, and time it against `ants.motion_correction`.

    python -m benchmarks.experiments.motion [--peers PYTHON] [--volumes 200] [--peer-volumes N] [--noise 0.05]

The motion is a random walk with jitter and occasional jumps, of up to about 3 mm and 3 degrees. SciPy resamples the
volumes with cubic splines, and each gets independent Rician noise. The errors are relative to the first volume: the
rotation angle, and the distance at the brain's centroid. Each tool runs in a new process, from file to file and
including imports, on the threads that OMP_NUM_THREADS allows. ANTs runs only with --peers, and with --peer-volumes only
on the first N volumes.
"""

import argparse
import tempfile
from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

import transmorph as tm
from benchmarks.harness.datasets import DATA
from benchmarks.harness.tables import print_header, print_row
from benchmarks.harness.timing import TRANSMORPH, ProcessResult, call_in_subprocess, run_command
from transmorph.geometry.grid import apply_affine, create_affine_matrix

EPI = DATA / "brain_t1_epi" / "t2_epi.nii.gz"
NOISE_FRACTION = 0.05


def _generate_motion(count: int, centroid: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the rigid matrices (count, 4, 4) from the reference pose to each volume."""
    steps = rng.normal(0, 0.05, (count, 6)) + rng.normal(0, 0.6, (count, 6)) * (rng.random((count, 1)) < 0.04)
    parameters = np.cumsum(steps, 0) + rng.normal(0, 0.1, (count, 6))
    parameters *= 3 / np.abs(parameters).max()
    rotations = Rotation.from_rotvec(parameters[:, 3:], degrees=True).as_matrix()
    offsets = centroid + parameters[:, :3]
    return np.array([create_affine_matrix(rotations[i], offsets[i] - rotations[i] @ centroid) for i in range(count)])


def simulate_series(
    path: Path, count: int, noise_fraction: float
) -> tuple[nibabel.Nifti1Image, np.ndarray, np.ndarray]:
    """Simulate a seeded time series with rigid motion.

    Args:
        path: the reference volume.
        count: the number of volumes.
        noise_fraction: the standard deviation of the noise, as a fraction of the brain's mean intensity.

    Returns:
        The 4-D image, the true matrices (count, 4, 4), and the brain's centroid in mm.
    """
    reference, rng = nibabel.load(path), np.random.default_rng(0)
    values = reference.get_fdata(dtype=np.float32)
    centroid = apply_affine(reference.affine, ndimage.center_of_mass(values))
    sigma = noise_fraction * values[values > values.mean()].mean()
    true_matrices, coefficients = _generate_motion(count, centroid, rng), ndimage.spline_filter(values, mode="mirror")
    volumes = np.empty((*values.shape, count), np.float32, order="F")
    for index, matrix in enumerate(true_matrices):
        voxel_matrix = np.linalg.inv(matrix @ reference.affine) @ reference.affine
        volume = ndimage.affine_transform(coefficients, voxel_matrix, mode="mirror", prefilter=False)
        volumes[..., index] = np.hypot(volume + rng.normal(0, sigma, volume.shape), rng.normal(0, sigma, volume.shape))
    series = nibabel.Nifti1Image(volumes, reference.affine)
    series.header.set_xyzt_units("mm", "sec")
    series.header["pixdim"][4] = 2.0
    return series, true_matrices, centroid


def _compute_errors(paths: list[Path], expected: np.ndarray, centroid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    actual = np.array([tm.read_transform(path).matrix for path in paths])
    actual, expected = (matrices[1 : len(paths)] @ np.linalg.inv(matrices[0]) for matrices in (actual, expected))
    residual_rotations = Rotation.from_matrix((np.linalg.inv(expected) @ actual)[:, :3, :3])
    return np.linalg.norm((actual - expected) @ (*centroid, 1), axis=1), np.degrees(residual_rotations.magnitude())


def evaluate_correction(
    series: nibabel.Nifti1Image, true_matrices: np.ndarray, centroid: np.ndarray, ants_python: str | None
) -> tuple[ProcessResult, tuple[np.ndarray, np.ndarray]]:
    """Run motion correction on the output of `simulate_series`.

    Args:
        series: the 4-D image.
        true_matrices: the ground truth (T, 4, 4).
        centroid: the point at which the distance is measured, in mm.
        ants_python: the interpreter in which to run ANTs, or None to run transmorph.

    Returns:
        The resource usage, and the errors in mm and in degrees of each volume after the first.
    """
    with tempfile.TemporaryDirectory() as directory:
        series.to_filename(path := Path(directory, "series.nii.gz"))
        (output := Path(directory, "out")).mkdir()
        if ants_python:
            run, pattern = call_in_subprocess("peers.ants.correct_motion", path, output, python=ants_python), "*.mat"
        else:
            run, pattern = run_command(*TRANSMORPH, "motion", path, "-o", output), "transforms/*.h5"
        return run, _compute_errors(sorted(output.glob(pattern)), true_matrices, centroid)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", help="a Python interpreter with antspyx")
    parser.add_argument("--image", type=Path, default=EPI)
    parser.add_argument("--volumes", type=int, default=200)
    parser.add_argument("--peer-volumes", type=int)
    parser.add_argument("--noise", type=float, default=NOISE_FRACTION, help="a fraction of the brain's mean intensity")
    args = parser.parse_args()
    series, true_matrices, centroid = simulate_series(args.image, args.volumes, args.noise)
    tools = {"transmorph": (None, args.volumes)}
    if args.peers:
        tools["ANTs"] = args.peers, args.peer_volumes or args.volumes
    print_header("", "Volumes", "Mean, mm", "Max, mm", "Mean, degrees", "Max, degrees", "Seconds", "CPU seconds")
    for tool, (python, count) in tools.items():
        run, errors_by_unit = evaluate_correction(series.slicer[..., :count], true_matrices, centroid, python)
        cells = (cell for errors in errors_by_unit for cell in (errors.mean(), errors.max()))
        print_row(tool, count, *cells, f"{run.seconds:.1f}", f"{run.cpu_seconds:.1f}")


if __name__ == "__main__":
    main()
