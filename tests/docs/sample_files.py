"""Small synthetic inputs with the file names that the manual's examples use."""

import json
import pickle
import shutil
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import PIL.Image
from scipy import ndimage

import transmorph as tm
from tests.docs.pages import ROOT
from tests.helpers.dicom import write_dicom
from tests.helpers.phantoms import (
    create_axis_aligned_grid,
    create_head_phantom,
    remap_intensities,
    sample_foreground_points,
)
from tests.helpers.reference_checkpoint import write_reference_checkpoint
from tests.helpers.timeseries import create_head_series, create_trajectory
from transmorph.geometry.random import create_random_affine, create_random_field

GRID = create_axis_aligned_grid((22, 26, 20), 2.0)
SCAN_NAMES = ("fixed", "moving", "t1", "atlas", "template", "scan", "head", "a", "visit1", "visit2")


@cache
def create_subject_transform(subject_index):
    """Return the transform from a subject to the shared phantom."""
    rng = np.random.default_rng(subject_index)
    return create_random_field(GRID, rng, 0.7, 25).then(create_random_affine(GRID, rng, 3, 1.5))


@cache
def create_subject(subject_index):
    image, labels = create_head_phantom(GRID)
    return tm.resample(image, GRID, create_subject_transform(subject_index)), tm.resample(
        labels, GRID, create_subject_transform(subject_index), labels=True
    )


def prepare_path(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return Path(name)


def write_subject(subject_index, image, labels=None):
    for values, name in zip(create_subject(subject_index), (image, labels), strict=True):
        if name:
            tm.write_image(values, prepare_path(name))


def write_scans():
    for subject_index, name in enumerate((*SCAN_NAMES, "001", "002", "003", "004")):
        write_subject(subject_index, f"{name}.nii.gz", f"{name}_labels.nii.gz")
    for subject_index in range(2):
        write_subject(subject_index, f"scans/{subject_index}.nii.gz")
        write_subject(subject_index + 2, f"scans/sub{subject_index}/t1.nii.gz")
    for name in ("pd.nii.gz", "pet.nii.gz", "001_pet.nii.gz"):
        tm.write_image(remap_intensities(create_subject(1)[0]), name)
    scan, labels = create_subject(0)
    tm.write_image(labels, "aseg.mgz")
    tm.write_image(replace(scan, data=scan.data * 1.2 - 1000), "ct.nrrd")
    tm.write_image(replace(scan, data=scan.data / 100), "suv.nrrd")


def write_lists():
    rows = [
        f"00{index},00{index}.nii.gz,00{index}_labels.nii.gz,{'val' if index > 2 else 'train'}" for index in range(1, 5)
    ]
    Path("subjects.csv").write_text("\n".join(["id,image,labels,split", *rows]))
    Path("atlases.csv").write_text("\n".join(["id,image,labels,split", *rows[:2]]))
    rows = [f"{name},fixed.nii.gz,{name}.nii.gz,fixed_labels.nii.gz,{name}_labels.nii.gz" for name in ("001", "003")]
    Path("names.csv").write_text("id,name\n1,Scalp\n3,White matter\n")
    Path("cases.csv").write_text("\n".join(["id,fixed,moving,fixed_labels,moving_labels", *rows]))


def write_points():
    phantom_points = sample_foreground_points(create_head_phantom(GRID)[1], stride=150)
    for subject_index, role in enumerate(("fixed", "moving")):
        points = create_subject_transform(subject_index).inverse().map_points(phantom_points)
        np.savetxt(f"{role}_points.csv", points, delimiter=",", header="r,a,s", comments="")
    Path("landmarks.fcsv").write_text("# CoordinateSystem = RAS\nF1,4,-6,3,0,0,0,1,1,1,0,nasion,,\n")


def write_ants_files():
    field, matrix = create_subject_transform(1).components
    for prefix in ("ants_", "ants/001_", "ants/003_"):
        tm.write_transform(matrix, prepare_path(f"{prefix}0GenericAffine.mat"))
        tm.write_transform(field, f"{prefix}1Warp.nii.gz", GRID)
    tm.write_transform(field.inverse(), "ants_1InverseWarp.nii.gz", GRID)


def write_series():
    tm.write_image(create_head_series(create_trajectory(3, GRID), GRID), "bold.nii.gz")
    plane = create_axis_aligned_grid((40, 44, 1), 2.0)
    tm.write_image(create_head_series(create_trajectory(3, plane), plane), "cine.nii.gz")
    slices = create_subject(0)[0].numpy()[::2, ::2, 2::3].T.astype(np.uint16)
    for directory, frame_count, series_number in (("dicom", 1, 7), ("pet_dicom", 21, 1)):
        for frame, (k, pixels) in product(range(frame_count), enumerate(slices)):
            geometry = {"ImageOrientationPatient": [-1, 0, 0, 0, -1, 0], "ImagePositionPatient": [21, 25, 6 * k - 15]}
            tags = {"SeriesNumber": series_number, "TemporalPositionIdentifier": frame + 1, "PixelSpacing": [4, 4]}
            write_dicom(Path(directory, f"{frame}_{k}.dcm"), np.ascontiguousarray(pixels), **geometry, **tags)


def write_raster_images():
    def save_raster(name, values):
        PIL.Image.fromarray(np.clip(values, 0, 255).astype(np.uint8)).save(name)

    rng = np.random.default_rng(0)
    texture = 128 + 300 * ndimage.gaussian_filter(rng.normal(size=(110, 110)), 2)
    save_raster("a.png", texture[:100, :100])
    save_raster("b.png", texture[4:104, 6:106])
    values = create_head_phantom(create_axis_aligned_grid((48, 48, 1)))[0].numpy()[..., 0] / 4
    save_raster("mri.png", values)
    save_raster("pet.png", ndimage.gaussian_filter(values, 2))
    row, column = np.indices((270, 310))
    foreground_mask = np.hypot((row - 145) / 100, (column - 170) / 115) < 1
    save_raster(
        "photo.jpg",
        np.where(foreground_mask[..., None], (200, 80, 40), (40, 90, 160)) + rng.normal(0, 6, (270, 310, 3)),
    )
    save_raster("strokes.png", (abs(row - 145) < 3) * (abs(column - 170) < 40) + 2 * (row < 6))
    nuclei = np.hypot(row % 30 - 15, column % 30 - 15)[:60, :60] < 7
    save_raster("nuclei.tif", 30 + 150 * nuclei + rng.normal(0, 4, nuclei.shape))


def write_original_transmorph_files():
    write_reference_checkpoint(Path("TransMorph_Validation_dsc0.744.pth.tar"), "tiny")
    aseg = np.array([2, 3, 4, 7, 8, 10, 11, 12, 13, 14, 15, 16, 17, 18, 24, 28, 31, 41, 42, 43, 46, 47, 49, 50, 51])
    aseg = np.append(aseg, [52, 53, 54, 60, 63])
    for subject_index, name in enumerate(("atlas", "Train/subject_2", "Val/subject_1", "Test/subject_0")):
        image, tissues = (volume.numpy() for volume in create_subject(subject_index))
        index = np.indices(tissues.shape)
        labels = aseg[(index[0] // 2 + 7 * (index[1] // 3)) % len(aseg)] * (tissues > 0)
        prepare_path(f"IXI_data/{name}.pkl").write_bytes(pickle.dumps((image / image.max(), labels.astype(np.uint8))))


def write_learn2reg():
    scans = [f"./imagesTr/OASIS_{subject_index:04}_0000.nii.gz" for subject_index in (1, 2, 395, 396)]
    training = [{"image": name, "label": name.replace("images", "labels")} for name in scans]
    for subject_index, entry in enumerate(training):
        write_subject(subject_index, f"OASIS/{entry['image']}", f"OASIS/{entry['label']}")
    dataset = {"name": "OASIS", "training": training, "registration_val": [{"fixed": scans[2], "moving": scans[3]}]}
    Path("OASIS/OASIS_dataset.json").write_text(json.dumps(dataset))


def write_sample_files():
    """Write every sample file into the working directory."""
    shutil.copytree(ROOT / "examples", "examples")
    for write_files in (
        write_scans,
        write_lists,
        write_points,
        write_ants_files,
        write_series,
        write_raster_images,
        write_original_transmorph_files,
        write_learn2reg,
    ):
        write_files()
