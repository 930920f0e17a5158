"""Real and deliberately corrupted registration cases, on which verdict.py evaluates the verdict.

The thresholds are set on the suite `calibration`, and the figures are reported on the suite `test`. The two share no
subject and no corruption, although both have crops, and rotated and scaled headers. `_TEST_ONLY_SETS` are kinds of
image that the calibration does not contain.
"""

import csv
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from scipy import ndimage

import transmorph as tm
from benchmarks.harness.datasets import DATA, get_case_list, list_atlas_slices, list_subjects
from transmorph.geometry.grid import apply_affine, create_affine_matrix
from transmorph.geometry.random import create_random_affine, create_random_field
from transmorph.geometry.rotation import create_rotation_matrix
from transmorph.geometry.transform import DisplacementFieldTransform
from transmorph.io.datasets.manifests import read_cases
from transmorph.io.images import read_labels
from transmorph.io.points import read_point_pairs
from transmorph.ops.filter import smooth_gaussian

_TEST_ONLY_SETS = ("chaos", "acdc", "lung_ct", "miccai2012", "resect", "abdomen_ct_mr")
_CALIBRATION_SUBJECTS = {"liver_mr": ("19",), "ms_repeat": ("01",), "cardiac_lge": ("01", "03", "05")}
_SAMPLE_POINT_COUNT = 500
_SMALL_ERROR_VOXELS = 5
_GRADED_ERROR_VOXELS = (1.0, 4.5)  # The range of the mean error of a graded degradation, around the tolerance.
_PET_SIGMA_MM, _PET_SPACINGS_MM = 3.0, (2.0, 3.0)
# The relative FDG uptake of a region, by a substring of its name. Other labelled regions are grey matter.
_PET_UPTAKES = {"Ventricle": 0.0, "WM": 1.0, "capsule": 1.0, "callosum": 1.0}
_GREY_MATTER_UPTAKES, _HEAD_UPTAKE = (4.0, 2.5, 1.5), 0.4
_CAVITY_RADIUS_MM = (25.0, 45.0)
_RESECTION_NOISE = 0.03  # The width of the uniform noise, relative to the maximum intensity.


@dataclass(frozen=True)
class VerdictCase:
    """The inputs of one registration.

    Attributes:
        group: the data set, or the type of pair, under which the verdict is counted.
        fixed: the fixed image.
        moving: the moving image.
        fixed_labels: used only to score the result.
        moving_labels: used only to score the result.
        points: corresponding fixed and moving points, each (N, 3) in mm; used only to score the result.
        options: further keyword arguments of `tm.register`.
    """

    group: str
    fixed: tm.Image
    moving: tm.Image
    fixed_labels: tm.Image | None = None
    moving_labels: tm.Image | None = None
    points: tuple[np.ndarray, np.ndarray] | None = None
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def voxel_mm(self) -> float:
        """The edge of a cube that has the volume of a voxel of the coarser image."""
        return max(grid.spacing[grid.axes].prod() ** (1 / grid.ndim) for grid in (self.fixed.grid, self.moving.grid))

    def register(self, **options: Any) -> tm.Result:
        """Return the result of `tm.register` on these inputs, with further `options`."""
        labels = {"fixed_labels": self.fixed_labels, "moving_labels": self.moving_labels}
        return tm.register(self.fixed, self.moving, **labels, **self.options, **options)

    def sample_anatomy(self) -> np.ndarray:
        """Return seeded random points (N, 3), in mm, within the fixed labels or else the brighter fixed voxels."""
        image = self.fixed_labels or self.fixed
        values = image.data[0].float().numpy()
        indices = np.argwhere(values > (0 if self.fixed_labels else values.mean()))
        indices = np.random.default_rng(0).choice(indices, _SAMPLE_POINT_COUNT)
        return apply_affine(image.grid.affine, indices)


def _load_case(group: str, fixed: tuple, moving: tuple, point_paths: tuple = (), **options: Any) -> VerdictCase:
    """Read a case. `fixed` and `moving` each have an image path and, optionally, a label map path."""
    images = tm.read_image(fixed[0]), tm.read_image(moving[0])
    labels = [read_labels(paths[1]) for paths in (fixed, moving) if len(paths) > 1 and paths[1]]
    points = read_point_pairs(point_paths, (images[0].grid, images[1].grid)) if any(point_paths) else None
    return VerdictCase(group, *images, *labels, points=points, options=options)


def generate_listed_cases(name: str, is_selected: Callable[[str], bool] = bool) -> Iterator[VerdictCase]:
    """Yield the pairs of the data set `name` whose id satisfies `is_selected`."""
    for case in read_cases(get_case_list(name)):
        if is_selected(case.id):
            paths = (case.fixed, case.fixed_labels), (case.moving, case.moving_labels)
            yield _load_case(name, *paths, (case.fixed_points, case.moving_points))


def load_slice_case(group: str, fixed_name: str, moving_name: str) -> VerdictCase:
    """Read two JPEG images of `registration2d/<group>` by their stems, with the landmarks that both have."""
    paths = [DATA / "registration2d" / group / f"{name}.jpg" for name in (fixed_name, moving_name)]
    case = _load_case(group, paths[:1], paths[1:])
    fixed_points, moving_points = (
        read_point_pairs((path.with_suffix(".csv"),) * 2, (image.grid,) * 2)[0]
        for path, image in zip(paths, (case.fixed, case.moving), strict=True)
    )
    return replace(case, points=(fixed_points[: len(moving_points)], moving_points[: len(fixed_points)]))


def _simulate_pet_case(paths: tuple[str, str], seed: int) -> VerdictCase:
    """Pair an `ixi` subject's T1 with a rigidly displaced PET, which is simulated from the subject's label map."""
    rng, image, labels = np.random.default_rng(seed), tm.read_image(paths[0]), read_labels(paths[1])
    grid, values = image.grid, image.data.float()
    uptake, spacing_mm = rng.choice(_GREY_MATTER_UPTAKES), rng.choice(_PET_SPACINGS_MM)
    activity = torch.where(labels.data > 0, float(uptake), _HEAD_UPTAKE * (values > values.mean()))
    for row in csv.DictReader((DATA / "ixi/label_names.csv").read_text().splitlines()):
        for substring, uptake in _PET_UPTAKES.items():
            if substring in row["Name"]:
                activity[labels.data == int(row["Index"])] = uptake
    noise = torch.from_numpy(rng.standard_normal(activity.shape, dtype=np.float32)) * activity.sqrt()
    activity = smooth_gaussian((activity + noise)[None], _PET_SIGMA_MM / grid.spacing)[0].clamp(min=0)
    motion = create_random_affine(grid, rng, 5, 8)
    pet = tm.resample(tm.Image(activity, grid), grid.coarsened(spacing_mm), motion.inverse())
    points = VerdictCase("", image, pet, labels).sample_anatomy()
    return VerdictCase("MR and simulated PET", image, pet, points=(points, motion.map_points(points)))


def _simulate_resection_case(paths: tuple[str, str], seed: int) -> VerdictCase:
    """Pair an `ixi` subject's brain with a rigidly displaced copy. One has an open cavity, where it is scored."""
    rng, image, labels = np.random.default_rng(seed), tm.read_image(paths[0]), read_labels(paths[1])
    grid, is_brain = image.grid, ndimage.binary_fill_holes(ndimage.binary_closing(labels.numpy() > 0, iterations=2))
    positions = apply_affine(grid.affine, np.argwhere(is_brain))
    centre = positions[np.argmax(positions @ [*rng.standard_normal(2), 1])]
    radii = np.linalg.norm(positions - centre, axis=1) / rng.uniform(*_CAVITY_RADIUS_MM)
    brain = image.data.float() * torch.from_numpy(is_brain)
    resected = brain.clone()
    resected[0, is_brain] *= torch.from_numpy(radii > 1)
    fixed, moving = (
        tm.Image(values + _RESECTION_NOISE * brain.max() * torch.from_numpy(rng.random(grid.shape, np.float32)), grid)
        for values in ((brain, resected) if seed % 2 else (resected, brain))
    )
    motion, points = create_random_affine(grid, rng, 5, 8), rng.choice(positions[radii < 1.5], _SAMPLE_POINT_COUNT)
    moving = tm.resample(moving, grid, motion.inverse())
    return VerdictCase("simulated resection", fixed, moving, points=(points, motion.map_points(points)))


def generate_simulated_cases() -> Iterator[VerdictCase]:
    """Yield further pairs of the calibration, in which nothing deforms although a deformation raises the similarity."""
    for seed, paths in enumerate(list_subjects("ixi", "train")[20:28], 4):
        # An explicit metric disables the model selection and the detection of missing correspondence.
        pet, resection = _simulate_pet_case(paths, seed), _simulate_resection_case(paths, seed)
        yield replace(pet, options={"stages": "rigid"})
        for metric, smoothness in (("mind", 1 - seed % 2 / 2), (("mi", "lncc")[seed % 2], 1 + seed % 4)):
            yield replace(pet, options={"stages": "rigid,dense", "metric": metric, "smoothness": smoothness})
        yield from (resection, replace(resection, options={"metric": "lncc"}))


def generate_real_cases(suite: str) -> Iterator[VerdictCase]:
    """Yield the unmodified pairs of the suite `calibration` or `test`."""
    is_calibration = suite == "calibration"
    for name, pair_count in (("hippocampus", 12), ("oasis2d", 12), ("ixi", 4)):
        subjects = list_subjects(name, "train" if is_calibration else "test")
        for index in range(2 * pair_count if is_calibration else pair_count):
            yield _load_case(name, *subjects[2 * index : 2 * index + 2])
    for modality in ("ct", "pet", "spect"):
        for mr_path, moving_path in list_atlas_slices(modality)[
            slice(14, None, 3) if is_calibration else slice(0, 11, 10)
        ]:
            case = _load_case("MR and CT, PET or SPECT slices", (mr_path,), (moving_path,))
            yield replace(case, points=(case.sample_anatomy(),) * 2)  # The atlas is aligned.
    if is_calibration:
        yield load_slice_case("hands", "fixed", "moving")
        yield load_slice_case("histology", "kidney_he", "kidney_pancytokeratin")
        for name in ("pd_r10x13y17", "pd_bspline10"):
            yield _load_case(
                "ITK slices", *((DATA / f"registration2d/itk/{stem}.png",) for stem in ("t1_border20", name))
            )
    else:
        yield from (load_slice_case("histology", "lung_he", f"lung_{stain}") for stain in ("cc10", "cd31"))
    names = ("head_t1_pd/t1", "head_t1_pd/pd") if is_calibration else ("brain_t1_epi/t1", "brain_t1_epi/t2_epi")
    for options in ({}, {"stages": "rigid"}):
        yield _load_case("multimodal head", *((DATA / f"{name}.nii.gz",) for name in names), **options)
    for name, subjects in _CALIBRATION_SUBJECTS.items():
        yield from generate_listed_cases(name, lambda id, prefixes=subjects: id.startswith(prefixes) == is_calibration)
    for name in () if is_calibration else _TEST_ONLY_SETS:
        yield from generate_listed_cases(name)
    for seed, paths in enumerate(list_subjects("ixi", "train")[16:20] if is_calibration else ()):
        yield _simulate_pet_case(paths, seed)


def create_degraded_cases(suite: str, case: VerdictCase, transform: tm.Transform, seed: int) -> dict[str, VerdictCase]:
    """Replace the result of a case with worse transforms, which are assessed without a registration.

    Args:
        suite: `calibration` or `test`.
        case: a real case.
        transform: the result of registering `case`. Perturbed copies are scored against it.
        seed: seeds the random draws.

    Returns:
        The case for the name of each degradation.
    """
    rng, grid, points = np.random.default_rng(seed), case.fixed.grid, case.sample_anatomy()
    edge_length_mm, reference = grid.edge_length_mm, (points, transform.map_points(points))
    coarse_grid = grid.coarsened(edge_length_mm / 48)
    offsets = apply_affine(coarse_grid.affine, np.indices(coarse_grid.shape).reshape(3, -1).T) - rng.choice(points)
    envelope = np.exp(-np.square(offsets).sum(1, keepdims=True) / (2 * (edge_length_mm / 7) ** 2))
    direction = rng.standard_normal(grid.ndim) @ grid.directions
    direction /= np.linalg.norm(direction)
    if suite == "calibration":
        names = "random affine", "local translation"
        global_error = create_random_affine(grid, rng, 10, edge_length_mm / 15)
        local_error_mm = envelope * direction * edge_length_mm / 7
    else:
        names = "random field", "local rotation"
        global_error = create_random_field(grid, rng, edge_length_mm / 15, edge_length_mm / 4)
        axis = direction if grid.ndim == 3 else grid.normal
        tangents = np.cross(axis, offsets)
        local_error_mm = np.sin(1.5 * envelope) * tangents + (1 - np.cos(1.5 * envelope)) * np.cross(axis, tangents)
    voxels = (coarse_grid.world_to_voxel[:3, :3] @ local_error_mm.T).reshape(1, 3, *coarse_grid.shape)
    local_error = DisplacementFieldTransform.from_displacement(torch.from_numpy(voxels).float(), coarse_grid)
    cases = {
        name: replace(case, points=reference, options={"stages": [], "initial": error.then(transform)})
        for name, error in zip(names, (global_error, local_error), strict=True)
    }
    if suite == "calibration":  # Just beyond the tolerance.
        translation = tm.Affine(create_affine_matrix(offset=direction * _SMALL_ERROR_VOXELS * case.voxel_mm))
        options = {"stages": [], "initial": translation.then(transform)}
        cases["small translation"] = replace(case, points=reference, options=options)
        for name, error in zip(("graded affine", "graded local translation"), (global_error, local_error), strict=True):
            distances = np.linalg.norm(error.map_points(points) - points, axis=1) / case.voxel_mm
            factor = rng.uniform(*_GRADED_ERROR_VOXELS) / max(distances.mean(), np.quantile(distances, 0.95) / 2)
            error = DisplacementFieldTransform.from_displacement(factor * error.shift_on(coarse_grid), coarse_grid)
            cases[name] = replace(case, points=reference, options={"stages": [], "initial": error.then(transform)})
    if not isinstance(transform, tm.Affine):
        cases["too stiff"] = replace(case, options={"stages": [], "initial": transform.components[-1]})
    if case.group == "liver_mr":  # An explicit metric disables the sliding model, which fails at the abdominal wall.
        cases["no sliding"] = replace(case, options={"metric": "lncc"})
    return cases


def _map_moving(case: VerdictCase, function: Callable[[tm.Image], tm.Image]) -> VerdictCase:
    """Apply `function` to the moving image and to its label map."""
    return replace(case, moving=function(case.moving), moving_labels=function(case.moving_labels))


def _corrupt_header(case: VerdictCase, linear: np.ndarray) -> VerdictCase:
    """Multiply the moving voxel-to-world matrix by the (3, 3) matrix `linear`, about the central voxel."""

    def transform_grid(image: tm.Image) -> tm.Image:
        centre = (np.array(image.grid.shape) - 1) / 2
        affine = image.grid.affine @ create_affine_matrix(linear, centre - linear @ centre)
        return replace(image, grid=tm.Grid(image.grid.shape, affine))

    return _map_moving(case, transform_grid)


def _crop_moving(case: VerdictCase, start: np.ndarray, shape: np.ndarray) -> VerdictCase:
    """Keep the moving voxels from the index `start` (3,) to `start + shape`."""
    region, grid = (slice(None), *map(slice, start, start + shape)), case.moving.grid.get_subgrid(start, shape)
    return _map_moving(case, lambda image: replace(image, data=image.data[region], grid=grid))


def _corrupt_voxels(case: VerdictCase, function: Callable[[torch.Tensor], torch.Tensor]) -> VerdictCase:
    return _map_moving(case, lambda image: replace(image, data=function(image.data)))


def create_corrupted_cases(
    suite: str, case: VerdictCase, transform: tm.Transform, unrelated: tm.Image, seed: int
) -> dict[str, VerdictCase]:
    """Apply each corruption of a suite to one case.

    Args:
        suite: `calibration` or `test`.
        case: a clean case with label maps.
        transform: the result of registering `case`.
        unrelated: an image of different anatomy.
        seed: seeds the random draws, and selects among the variants of a corruption.

    Returns:
        The corrupted case for the name of each corruption.
    """
    rng, moving, grid = np.random.default_rng(seed), case.moving, case.moving.grid
    values, is_spatial_axis = moving.data.float(), np.array(grid.shape) > 1
    axis = int(np.argmax(grid.extent * is_spatial_axis))  # The longest axis, in mm.
    edge_length_mm, axis_length = case.fixed.grid.edge_length_mm, grid.shape[axis]
    if suite == "calibration":
        blocks = np.array_split(np.arange(axis_length), 6)
        permutation = torch.from_numpy(np.concatenate([blocks[i] for i in (3, 0, 5, 2, 1, 4)]))
        shear = np.eye(3)
        shear[tuple(grid.axes[:2])] = 0.9 * grid.spacing[grid.axes[1]] / grid.spacing[grid.axes[0]]
        misalignment = create_random_affine(case.fixed.grid, rng, 50, 0.15 * edge_length_mm)
        initial_transform = misalignment.then(transform.components[-1])
        blurred = smooth_gaussian(values[None], edge_length_mm / 12 / grid.spacing)[0]
        rotation_axis = np.eye(3)[np.argmin(grid.shape)]
        rotation = create_rotation_matrix(np.radians(60 + 20 * seed) * rotation_axis)
        corner = rng.integers(2, size=3)
        is_scaled = is_spatial_axis if seed % 3 == 0 else np.arange(3) == grid.axes[seed // 4 % grid.ndim]

        def crop_corner(fraction: float) -> VerdictCase:
            shape = np.ceil(fraction ** (1 / grid.ndim) * np.array(grid.shape)).astype(int)
            return _crop_moving(case, (grid.shape - shape) * corner, shape)

        return {
            "permuted slabs": _corrupt_voxels(case, lambda data: data.index_select(1 + axis, permutation)),
            "wrap-around": _corrupt_voxels(case, lambda data: data.roll(axis_length * 2 // 5, 1 + axis)),
            "sheared header": _corrupt_header(case, shear),
            "scaled header": _corrupt_header(case, np.diag(np.where(is_scaled, (2.6, 0.4, 1.8, 0.55)[seed % 4], 1))),
            "strong blur": replace(case, moving=replace(moving, data=blurred)),
            "no linear stage": replace(case, options={"stages": "dense", "initial": initial_transform}),
            "mirrored": _corrupt_voxels(case, lambda data: data.flip(1 + axis)),
            "rotated header": _corrupt_header(case, rotation * grid.spacing / grid.spacing[:, None]),
            "large corner": crop_corner(0.5),
            "medium corner": crop_corner(0.3),
            "small corner": crop_corner(0.15),
        }
    noise = torch.from_numpy(rng.standard_normal(values.shape, dtype=np.float32)) * values.std()
    vertical_axis = np.argmax(np.abs(grid.affine[2 if grid.ndim == 3 else 1, :3] / grid.spacing) * is_spatial_axis)
    rotation_axis = np.eye(3)[next(i for i in np.argsort(grid.shape) if i != vertical_axis)]
    scale = np.where(is_spatial_axis, (2.0, 0.5, 3.0)[seed % 3], 1.0)
    scale = scale if seed % 2 else np.where(np.arange(3) == axis, scale, 1)
    start, shape = np.zeros(3, int), np.array(grid.shape)
    start[axis], shape[axis] = axis_length // 8, axis_length // 3
    return {
        "other anatomy": VerdictCase(case.group, case.fixed, unrelated),
        "noise": replace(case, moving=replace(moving, data=noise if seed % 2 else values + 8 * noise)),
        "upside down": _corrupt_header(case, np.round(create_rotation_matrix(np.pi * rotation_axis))),
        "wrong voxel size": _corrupt_header(case, np.diag(scale)),
        "little overlap": _crop_moving(case, start, shape),
    }
