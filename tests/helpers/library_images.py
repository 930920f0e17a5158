"""A check that another library's in-memory images give the same results as their files."""

import numpy as np
import torch

import transmorph as tm
from tests.helpers.phantoms import create_head_phantom
from transmorph.execution.fingerprint import compute_digest

OBLIQUE_GRID = tm.Grid(
    (14, 16, 12), np.array([[0, 2.4, -3.2, 5], [-4, 0, 0, 29], [0, 1.8, 4.26667, -35], [0, 0, 0, 1]])
)


def assert_same_image(actual, expected):
    np.testing.assert_allclose(actual.grid.affine, expected.grid.affine, atol=1e-4)
    torch.testing.assert_close(actual.data, expected.data, check_dtype=False, atol=1e-2, rtol=1e-3)


def assert_workflows_accept(read_file, directory):
    """`read_file(path)` returns the library's image."""
    (fixed, labels), moving = create_head_phantom(OBLIQUE_GRID), create_head_phantom(OBLIQUE_GRID, 1)[0]
    paths = [str(directory / f"{name}.nii") for name in ("fixed", "moving", "labels")]
    for image, path in zip((fixed, moving, labels), paths, strict=True):
        tm.write_image(image, path)

    def run_workflows(fixed, moving, labels):
        options = {"fixed_labels": labels, "moving_labels": labels}
        result = tm.register(fixed, moving, stages="moments", fixed_mask=labels, **options)
        shifted = tm.Affine(np.eye(4) + 3 * np.eye(4, k=3))
        return result.warped, tm.apply(shifted, moving, reference=fixed), tm.evaluate(shifted, **options)["dice"]

    actual, expected = run_workflows(*map(read_file, paths)), run_workflows(*paths)
    assert_same_image(actual[0], expected[0])
    assert_same_image(actual[1], expected[1])
    assert actual[2] == expected[2]

    # A cohort resumes by this digest, so it must cover the geometry.
    tm.write_image(tm.Image(fixed.data, tm.Grid(fixed.grid.shape, np.eye(4))), paths[1])
    assert (
        compute_digest(read_file(paths[0]))
        == compute_digest(read_file(paths[0]))
        != compute_digest(read_file(paths[1]))
    )
