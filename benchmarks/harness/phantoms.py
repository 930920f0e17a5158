"""Seeded pairs of synthetic images of any shape, with a known deformation. No default was tuned on them.

    python -m benchmarks.harness.phantoms ct|head OUTPUT_DIRECTORY [--shape I J K]

Writes fixed.nii.gz, moving.nii.gz, fixed_points.csv and moving_points.csv, and for the head also label maps.
The anatomy is defined in millimetres, so the shape only determines the voxel spacing.

ct    a chest in int16 HU: body, lungs with vessels, heart, spine, ribs and a table, with noise of 20 HU. The images
      differ by respiratory motion of up to 25 mm at the diaphragm, and by a translation of 9 mm. The landmarks are
      vessel bifurcations.
head  a T1-like head with a folded cortex, ventricles and nuclei, under a smooth random deformation and an affine
      transform. The landmarks lie on the white matter surface.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
import torch
from isal import igzip
from scipy.spatial.transform import Rotation
from torch import Tensor

Coordinates = Sequence[Tensor]  # x, y and z in mm, which broadcast against each other.
Deformation = Callable[[Coordinates], Coordinates]
IDENTITY: Deformation = tuple
_CHUNK_VOXEL_COUNT = 2**18  # Small enough for the intermediate tensors to stay in the CPU cache.
_LUNG_ELLIPSOIDS = [((sign * 72, 5, 10), (58, 78, 125)) for sign in (-1, 1)]  # Centre and radii, in mm.


@dataclass(frozen=True)
class PhantomGrid:
    """An axis-aligned grid centred on the origin. Its volumes have the shape (K, J, I), the memory order of NIfTI.

    Attributes:
        shape: the voxel counts (I, J, K).
        extent: the field of view along x, y and z, in mm.
    """

    shape: Sequence[int]
    extent: Sequence[float]

    @property
    def spacing(self) -> np.ndarray:
        """The voxel spacing along x, y and z, in mm."""
        return np.divide(self.extent, self.shape)

    @property
    def affine(self) -> np.ndarray:
        """The (4, 4) voxel-to-world matrix."""
        return nibabel.affines.from_matvec(np.diag(self.spacing), (self.spacing - self.extent) / 2)

    def get_coordinates(self, region: Sequence[slice]) -> Coordinates:
        """Return the voxel centres of `region`, which is one slice for each of K, J and I."""
        z, y, x = (
            ((torch.arange(length) - (length - 1) / 2) * spacing)[axis_slice]
            for length, spacing, axis_slice in zip(self.shape[::-1], self.spacing[::-1], region, strict=True)
        )
        return x, y[:, None], z[:, None, None]

    def render_volume(self, function: Callable[[Coordinates], Tensor], dtype: torch.dtype) -> Tensor:
        """Evaluate `function` at every voxel centre, in chunks along K, and return a volume of `dtype`."""
        volume = torch.empty(*self.shape[::-1], dtype=dtype)
        step = max(_CHUNK_VOXEL_COUNT // (self.shape[0] * self.shape[1]), 1)
        for k in range(0, self.shape[2], step):
            volume[k : k + step] = function(self.get_coordinates((slice(k, k + step), slice(None), slice(None))))
        return volume

    def sample_volume(self, volume: Tensor, coordinates: Coordinates) -> Tensor:
        """Interpolate `volume` trilinearly at `coordinates`, with border padding."""
        normalized = (2 * position / extent for position, extent in zip(coordinates, self.extent, strict=True))
        grid = torch.stack(torch.broadcast_tensors(*normalized), -1)[None]
        return torch.nn.functional.grid_sample(volume[None, None], grid, "bilinear", "border", False)[0, 0]

    def write_volume(self, volume: Tensor, path: Path) -> None:
        """Write `volume` to the .nii.gz file `path`."""
        image = nibabel.Nifti1Image(volume.numpy().T, self.affine)
        image.header.set_xyzt_units("mm", "sec")
        with igzip.open(path, "wb") as file:
            file.write(image.to_bytes())


def _compute_ellipsoid_depth(coordinates: Coordinates, centre: Sequence[float], radii: Sequence[float]) -> Tensor:
    """Approximate the signed distance to an ellipsoid in mm, positive inside. Two radii define a cylinder along z."""
    axes = zip(coordinates, centre, radii, strict=False)
    return (1 - sum(((position - offset) / radius) ** 2 for position, offset, radius in axes).sqrt()) * min(radii)


def _blend_tissue(background: Tensor, depth: Tensor, intensity: float | Tensor, edge_width_mm: float) -> Tensor:
    """Overlay `intensity` where the signed distance `depth` is positive, with a linear partial-volume edge."""
    return background + (depth / edge_width_mm + 0.5).clamp(0, 1) * (intensity - background)


def _compute_lung_depth(coordinates: Coordinates) -> Tensor:
    lungs = torch.maximum(*(_compute_ellipsoid_depth(coordinates, *lung) for lung in _LUNG_ELLIPSOIDS))
    diaphragm = _compute_ellipsoid_depth((coordinates[0].abs(), *coordinates[1:]), (65, 10, -150), (85, 95, 85))
    heart = _compute_ellipsoid_depth(coordinates, (-22, 30, -25), (58, 48, 55))
    return torch.minimum(lungs, -torch.maximum(diaphragm, heart))


def _compute_chest_hu(coordinates: Coordinates, edge_width_mm: float) -> Tensor:
    x, y, z = coordinates
    table = 4 - (y + 135 - x**2 / 1500).abs()
    body = _compute_ellipsoid_depth(coordinates, (0, 0), (160, 112))
    heart = _compute_ellipsoid_depth(coordinates, (-22, 30, -25), (52, 42, 48))
    ribs = torch.minimum(3 - (body - 16).abs(), 4.1 * (torch.cos((z + 0.3 * y) / 4.1) - 0.3))
    spine = torch.minimum(_compute_ellipsoid_depth(coordinates, (0, -72), (18, 16)), 4.5 * (torch.cos(z / 4.5) + 0.8))
    lungs, bone, hu = _compute_lung_depth(coordinates), torch.maximum(ribs, spine), torch.tensor(-1000.0)
    for depth, tissue_hu in (table, 200), (body, -100), (body - 10, 45), (heart, 110), (lungs, -850), (bone, 650):
        hu = _blend_tissue(hu, depth, tissue_hu, edge_width_mm)
    return hu


def _generate_vessels(rng: np.random.Generator) -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
    """Yield the start, end and radius in mm of each branch of the binary vessel trees that start at the hila."""
    roots = [(np.array([sign * 45.0, -5, 25]), (sign, y, z)) for sign in (-1, 1) for y in (-1, 1) for z in (-2, 0, 2)]
    queue = [(start, np.array(direction, float), 0) for start, direction in roots]
    for start, direction, generation in queue:
        norm = np.linalg.norm(direction)
        end = start + 30 * 0.85**generation * direction / norm
        if generation < 8 and _compute_lung_depth(torch.from_numpy(end)) > 2:
            yield start, end, 3.5 * 0.8**generation
            deflection = rng.normal(0, 0.55, 3)
            queue += [(end, direction / norm + sign * deflection, generation + 1) for sign in (-1, 1)]


def _draw_vessel(volume: Tensor, grid: PhantomGrid, start: np.ndarray, end: np.ndarray, radius: float) -> None:
    edge_width_mm, segment = grid.spacing.mean(), end - start
    corners = np.minimum(start, end) - radius - edge_width_mm, np.maximum(start, end) + radius + edge_width_mm
    lower, upper = ((corner / grid.spacing + np.divide(grid.shape, 2)).clip(0).astype(int) for corner in corners)
    region = tuple(map(slice, lower[::-1], upper[::-1] + 1))
    offsets = [position - origin for position, origin in zip(grid.get_coordinates(region), start, strict=True)]
    # The nearest point of the centreline is start + t * segment.
    t = (sum(offsets[i] * segment[i] for i in range(3)) / (segment @ segment)).clamp(0, 1)
    distance = sum((offsets[i] - t * segment[i]) ** 2 for i in range(3)).sqrt()
    volume[region] = _blend_tissue(volume[region], radius - distance, 50, edge_width_mm)


def _apply_respiration(coordinates: Coordinates) -> Coordinates:
    x, y, z = coordinates
    inferior_weight = torch.exp(-(((z + 80) / 130) ** 2))
    central_weight = torch.exp(-((x / 135) ** 4) - ((y - 10) / 90) ** 4)
    ripple = 2 * torch.sin(x / 31 + z / 43) * central_weight
    return (
        0.98 * x + 4 + ripple,
        y - 6 * inferior_weight * torch.sigmoid(y / 30) + 3 - ripple,
        z + 25 * inferior_weight * central_weight - 7,
    )


def _write_landmarks(directory: Path, fixed_points: Tensor, deformation: Deformation) -> None:
    for role, points in ("fixed", fixed_points), ("moving", torch.stack(deformation(fixed_points.T), 1)):
        np.savetxt(directory / f"{role}_points.csv", points, "%.4f", ",", header="r,a,s", comments="")


def write_ct_pair(directory: Path, shape: Sequence[int]) -> None:
    """Write the fixed and moving chest CT with their landmarks.

    Args:
        directory: an existing output directory.
        shape: the voxel counts (I, J, K).
    """
    grid, generator = PhantomGrid(shape, extent=(360, 360, 320)), torch.Generator().manual_seed(0)
    noiseless = grid.render_volume(lambda points: _compute_chest_hu(points, grid.spacing.mean()), torch.float32)
    branches = list(_generate_vessels(np.random.default_rng(0)))
    for branch in branches:
        _draw_vessel(noiseless, grid, *branch)
    for role, deformation in ("fixed", _apply_respiration), ("moving", IDENTITY):

        def simulate_scan(coordinates: Coordinates, deformation: Deformation = deformation) -> Tensor:
            hu = grid.sample_volume(noiseless, deformation(coordinates))
            return (hu + 20 * torch.randn(hu.shape, generator=generator)).round().clamp(min=-1024)

        grid.write_volume(grid.render_volume(simulate_scan, torch.int16), directory / f"{role}.nii.gz")
    bifurcations = fixed_points = torch.from_numpy(np.array([end for _, end, _ in branches[::5]]))
    for _ in range(30):  # Inverts the deformation at the bifurcations, by fixed-point iteration.
        fixed_points = fixed_points + bifurcations - torch.stack(_apply_respiration(fixed_points.T), 1)
    _write_landmarks(directory, fixed_points, _apply_respiration)


def _create_smooth_noise(rng: np.random.Generator, count: int, wavelength_mm: float) -> Callable[[Coordinates], Tensor]:
    """Return a sum of `count` random plane waves sin(ax + by + cz + d), scaled to an RMS of 1."""
    directions = Rotation.random(count, rng).as_matrix()[:, 0]
    wave_vectors = directions * rng.uniform(0.7, 1.3, (count, 1)) * 2 * np.pi / wavelength_mm
    waves = np.c_[wave_vectors, rng.uniform(0, 2 * np.pi, count)].tolist()
    return lambda xyz: (
        sum(torch.sin(a * xyz[0] + b * xyz[1] + (c * xyz[2] + d)) for a, b, c, d in waves) / (count / 2) ** 0.5
    )


def create_deformation(
    seed: int, rms_mm: float = 2.0, max_scale_change: float = 0.04, pose_range: float = 4.0
) -> Deformation:
    """Draw a subject's deformation: an affine transform plus a smooth displacement field.

    Args:
        seed: identifies the subject.
        rms_mm: the RMS of each displacement component.
        max_scale_change: each axis is scaled by a factor within 1 +/- this value.
        pose_range: twice the standard deviation of each rotation component in degrees, and of each translation
            component in mm.

    Returns:
        The map from the subject's world coordinates to those of the template head.
    """
    rng = np.random.default_rng(seed)
    rotation = Rotation.from_rotvec(rng.normal(0, pose_range / 2, 3), degrees=True).as_matrix()
    scale = 1 + rng.uniform(-max_scale_change, max_scale_change, 3)
    matrix = np.c_[rotation * scale, rng.normal(0, pose_range / 2, 3)].tolist()
    displacements = [_create_smooth_noise(rng, count=3, wavelength_mm=90) for _ in matrix]
    return lambda xyz: [
        row[0] * xyz[0] + row[1] * xyz[1] + row[2] * xyz[2] + row[3] + rms_mm * displacement(xyz)
        for row, displacement in zip(matrix, displacements, strict=True)
    ]


def _compute_head_tissues(coordinates: Coordinates) -> list[tuple[Tensor, int]]:
    """Return the signed distance and intensity of each tissue. Later tissues overlay earlier ones."""
    scalp = _compute_ellipsoid_depth(coordinates, (0, 0, 0), (76, 94, 78))
    folding = _create_smooth_noise(np.random.default_rng(0), count=7, wavelength_mm=24)(coordinates)
    mirrored = coordinates[0].abs(), *coordinates[1:]
    return [
        (scalp, 700),
        (scalp - 5, 80),  # Skull.
        (scalp - 11, 200),  # CSF.
        (scalp - 13 - 5 * (folding - 0.7).relu(), 520),  # Cortex.
        (scalp - 22 - 6 * folding.clamp(min=-1), 820),  # White matter.
        (_compute_ellipsoid_depth(mirrored, (24, 4, -12), (10, 17, 11)), 620),  # Nuclei.
        (_compute_ellipsoid_depth(mirrored, (10, -4, 8), (7, 28, 10)), 180),  # Ventricles.
    ]


def render_head(grid: PhantomGrid, deformation: Deformation, seed: int) -> tuple[Tensor, Tensor]:
    """Render the head phantom.

    Args:
        grid: the output grid.
        deformation: maps its world coordinates to those of the template head.
        seed: the seed of the Rician noise.

    Returns:
        The int16 image and the uint8 label map of the brain, both (K, J, I).
    """
    generator = torch.Generator().manual_seed(seed)

    def compute_packed_values(coordinates: Coordinates) -> Tensor:
        """Return 8 * intensity + label, so that the anatomy is evaluated only once."""
        image, labels = torch.tensor(0.0), torch.tensor(0)
        for label, (depth, intensity) in enumerate(_compute_head_tissues(deformation(coordinates)), start=-2):
            image = _blend_tissue(image, depth, intensity, grid.spacing.min())
            labels = torch.where(depth > 0, max(label, 0), labels)
        real, imaginary = 15 * torch.randn(2, *image.shape, generator=generator)
        return 8 * torch.hypot(image + real, imaginary).round() + labels

    packed = grid.render_volume(compute_packed_values, torch.int16)
    return packed // 8, (packed % 8).byte()


def create_head_grid(shape: Sequence[int]) -> PhantomGrid:
    """Return a grid of `shape` voxels that covers the head."""
    return PhantomGrid(shape, extent=(184, 220, 188))


def write_head_pair(directory: Path, shape: Sequence[int], deformation: Deformation | None = None) -> None:
    """Write the fixed and moving head with their label maps and landmarks.

    Args:
        directory: an existing output directory.
        shape: the voxel counts (I, J, K).
        deformation: the true fixed-to-moving transform; by default that of seed 1.
    """
    grid, deformation = create_head_grid(shape), deformation or create_deformation(seed=1)
    for seed, (role, to_template) in enumerate((("fixed", deformation), ("moving", IDENTITY))):
        image, labels = render_head(grid, to_template, seed)
        grid.write_volume(image, directory / f"{role}.nii.gz")
        grid.write_volume(labels, directory / f"{role}_labels.nii.gz")
    points = torch.from_numpy(np.random.default_rng(0).uniform(-90, 90, (30_000, 3)))
    white_matter_depth = _compute_head_tissues(deformation(points.T))[4][0]
    _write_landmarks(directory, points[white_matter_depth.abs() < 1][:200], deformation)


def main() -> None:
    writers = {"ct": (write_ct_pair, (512, 512, 400)), "head": (write_head_pair, (92, 110, 94))}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("phantom", choices=writers)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--shape", type=int, nargs=3)
    args = parser.parse_args()
    write_pair, default_shape = writers[args.phantom]
    args.output_directory.mkdir(parents=True, exist_ok=True)
    write_pair(args.output_directory, args.shape or default_shape)


if __name__ == "__main__":
    main()
