"""The public stage protocol, through examples/custom_stage.py."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import transmorph as tm
from tests.helpers.phantoms import create_axis_aligned_grid, create_head_phantom, transform_header
from transmorph.geometry.grid import create_affine_matrix

AxialSearch = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "custom_stage.py"))["AxialSearch"]


@pytest.mark.parametrize("initial_offset_mm", [0.0, 20.0])
def test_example_stage_recovers_axial_translation(initial_offset_mm):
    fixed, _ = create_head_phantom(create_axis_aligned_grid((24, 28, 24), 4.0))
    expected = create_affine_matrix(offset=(0, 0, 60.0))
    initial = tm.Affine(create_affine_matrix(offset=(0, 0, initial_offset_mm)))
    result = tm.register(fixed, transform_header(fixed, expected), stages=[AxialSearch(radius_mm=80)], initial=initial)
    np.testing.assert_allclose(result.transform.matrix, expected, atol=1e-6)
    (record,) = result.metrics["stages"]
    assert (record["name"], record["offset_mm"]) == ("axial-search", 60 - initial_offset_mm)


@pytest.mark.parametrize(
    ("return_value", "message"),
    [(tm.Affine(np.eye(4)), "returned Affine"), (tm.StageResult(np.eye(4)), "whose transform is ndarray")],
)
def test_register_rejects_invalid_stage_result(return_value, message):
    class InvalidStage:
        name = "invalid"

        def __call__(self, pair, initial_transform):
            return return_value

    image, _ = create_head_phantom(create_axis_aligned_grid((24, 28, 24), 4.0))
    with pytest.raises(tm.InputError, match=f"The invalid stage .*{message}"):
        tm.register(image, image, stages=[InvalidStage()])
