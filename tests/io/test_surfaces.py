import nibabel as nib
import numpy as np
import pytest

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid, create_affine_matrix
from transmorph.io.surfaces import open_surface

TKREGISTER_POINTS = np.array([[1.0, 2, 3], [9, 2, 3], [1, 7, 4]])
CENTRE = np.array([5.0, 30, -20])
SCANNER_POINTS = TKREGISTER_POINTS + CENTRE
SMALL_GRID, LARGE_GRID = (Grid((size,) * 3, create_affine_matrix(offset=CENTRE - size / 2)) for size in (30, 256))


def write_gifti(path, points, spaces, has_surface_centre=False):
    metadata = {f"VolGeomC_{axis}": str(value) for axis, value in zip("RAS", CENTRE, strict=True)}
    if has_surface_centre:
        metadata |= {"SurfaceCenterX": "5", "SurfaceCenterY": "4.5", "SurfaceCenterZ": "3.5"}
    matrix = create_affine_matrix(offset=CENTRE if spaces == ("unknown", "scanner") else 0)
    system = nib.gifti.GiftiCoordSystem(*(nib.nifti1.xform_codes.code[space] for space in spaces), matrix)
    array = nib.gifti.GiftiDataArray(np.float32(points), "pointset", coordsys=system, meta=metadata)
    nib.GiftiImage(darrays=[array]).to_filename(path)
    return path


@pytest.mark.parametrize(
    ("points", "spaces", "has_surface_centre", "grid"),
    [
        (SCANNER_POINTS, ("scanner", "unknown"), False, None),
        (TKREGISTER_POINTS, ("unknown", "scanner"), True, None),
        (SCANNER_POINTS, ("unknown", "scanner"), True, None),
        (SCANNER_POINTS, ("talairach", "talairach"), True, None),
        (SCANNER_POINTS, ("unknown", "talairach"), False, SMALL_GRID),
        (TKREGISTER_POINTS, ("unknown", "talairach"), False, SMALL_GRID),
    ],
)
def test_open_gifti_adds_centre_offset_exactly_once(tmp_path, points, spaces, has_surface_centre, grid):
    path = write_gifti(tmp_path / "a.surf.gii", points, spaces, has_surface_centre)
    np.testing.assert_allclose(open_surface(path, grid).points, SCANNER_POINTS)


@pytest.mark.parametrize("grid", [None, LARGE_GRID])
def test_open_gifti_rejects_ambiguous_coordinate_system(tmp_path, grid):
    path = write_gifti(tmp_path / "a.surf.gii", SCANNER_POINTS, ("unknown", "talairach"))
    with pytest.raises(InputError, match=r"a\.surf\.gii: .*ambiguous.* 36\.4 mm"):
        open_surface(path, grid)


def test_open_binary_stl_accepts_padding_and_rejects_wrong_triangle_count(tmp_path):
    triangles = (np.arange(1, 13, dtype="<f4").tobytes() + bytes(2)) * 3
    (path := tmp_path / "a.stl").write_bytes(bytes(80) + (3).to_bytes(4, "little") + triangles + bytes(99))
    assert len(open_surface(path).points) == 9
    path.write_bytes(bytes(80) + (2).to_bytes(4, "little") + triangles)
    with pytest.raises(InputError, match="not a complete STL"):
        open_surface(path)
