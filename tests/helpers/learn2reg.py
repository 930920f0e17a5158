"""A small synthetic dataset in Learn2Reg's layout."""

import json

import nibabel
import numpy as np
from scipy.ndimage import gaussian_filter

from tests.helpers.phantoms import create_oblique_grid

VOLUME_SHAPE = (18, 22, 15)


def create_smooth_noise(seed, shape=VOLUME_SHAPE):
    """Create Gaussian-smoothed float32 noise with a standard deviation of 1."""
    values = gaussian_filter(np.random.default_rng(seed).normal(size=shape), 2)
    return (values / values.std()).astype(np.float32)


def get_scan_path(subject_id, modality=0):
    return f"./imagesTr/Task_{subject_id:04}_{modality:04}.nii.gz"


def create_pair_entry(fixed_id, moving_id):
    return {"fixed": get_scan_path(fixed_id), "moving": get_scan_path(moving_id)}


def write_dataset(directory, **overrides):
    """Write five scans with different affines, and return the JSON path.

    Scans 3, 4 and 5 are in validation pairs. The test scans are listed, but their files do not exist.
    """
    training = []
    for subject_id in range(1, 6):
        grid = create_oblique_grid(VOLUME_SHAPE)
        affine = grid.affine @ np.diag([1 + subject_id / 50, 1, 1 - subject_id / 40, 1])
        affine[:3, 3] += 0.3 * subject_id
        values = create_smooth_noise(0) + 0.3 * create_smooth_noise(subject_id)
        volumes = {"image": values, "label": np.digitize(values, (-0.5, 0.3, 1.2)), "mask": values > -1}
        entry = {file_type: get_scan_path(subject_id).replace("images", f"{file_type}s") for file_type in volumes}
        entry["landmarks"] = get_scan_path(subject_id).replace("images", "landmarks").replace(".nii.gz", ".csv")
        for name in entry.values():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
        for file_type, volume in volumes.items():
            dtype = "f4" if file_type == "image" else "u1"
            nibabel.Nifti1Image(volume.astype(dtype), affine).to_filename(directory / entry[file_type])
        points = np.random.default_rng(subject_id).uniform(0, 14, (9, 3))
        points[0] = 0
        np.savetxt(directory / entry["landmarks"], points, delimiter=",")
        training.append(entry)
    document = {
        "name": "Task",
        "training": training,
        "test": [{"image": "./imagesTs/Task_0008_0000.nii.gz"}, {"image": "./imagesTs/Task_0009_0000.nii.gz"}],
        "training_paired_images": [create_pair_entry(1, 2), create_pair_entry(3, 4), create_pair_entry(2, 5)],
        "registration_val": [create_pair_entry(3, 4), create_pair_entry(4, 5)],
        "registration_test": [{role: name.replace("Tr", "Ts") for role, name in create_pair_entry(8, 9).items()}],
    }
    (directory / "Task_dataset.json").write_text(json.dumps(document | overrides))
    return directory / "Task_dataset.json"
