import json
import struct

import nibabel as nib
import numpy as np
import pytest

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid, create_affine_matrix
from transmorph.io.coordinates import RAS_TO_LPS, RasterGrid
from transmorph.io.points import open_points, read_point_pairs, read_points
from transmorph.io.surfaces import open_surface

RAS_POINTS = np.array([[-1.5, 2, 3], [4, -5.25, -1206]])
GRID = Grid((9, 9, 9), create_affine_matrix((0.5, 0.25, -3), (-2, 1, 0)))
MARKUPS = {
    "markups": [
        {
            "type": "Fiducial",
            "coordinateSystem": "LPS",
            "controlPoints": [
                {"label": "nasé", "position": [1.5, -2, 3]},
                {"label": "later", "position": "", "positionStatus": "undefined"},
                {"label": "inion", "position": [-4, 5.25, -1206]},
            ],
        }
    ]
}
FILES = {
    "xyz.csv": "x,y,z\n-1.5,2,3\n4,-5.25,-1206\n",
    "excel.csv": "\ufeffLandmarks\r\n\r\nName;X (mm);Y (mm);Z (mm)\r\nnasé;-1,5;2;3\r\n;;;\r\n007;4;-5,25;-1206\r\n",
    "slicer.csv": "label,l,p,s,defined\nnasé,1.5,-2,3,1.0\n007,-4,5.25,-1.206e+03,TRUE\n",
    "voxels.csv": "i,j,k\n1,4,-1\n12,-25,402\n",
    "point.txt": "point\r\n2\r\n1.5 -2 3\r\n-4\t5.25 -1206\r\n\r\n",
    "index.txt": "index\n2\n1 4 -1\n12 -25 402\n",
    "unnamed.txt": "2\n1 4 -1\n12 -25 402\n",
    "new.fcsv": '# CoordinateSystem = LPS\n0,1.5,-2,3,0,0,0,1,1,1,0,"nasé, L",,\n1,-4,5.25,-1206,0,0,0,1,1,1,0,007,,\n',
    "old.fcsv": "# CoordinateSystem = 0\nF_0,-1.5,2,3,0,0,0,1,1,1,0,nasé,,\nF_1,4,-5.25,-1206,0,0,0,1,1,1,0,007,,\n",
    "a.mrk.json": json.dumps(MARKUPS, ensure_ascii=False),
}


@pytest.mark.parametrize("name", FILES)
def test_point_formats_read_as_ras_and_preserve_text_on_write(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    file = open_points(tmp_path / name, GRID)
    np.testing.assert_allclose(file.points, RAS_POINTS)
    file.write(RAS_POINTS + 0.125, tmp_path / f"moved_{name}", GRID)
    np.testing.assert_allclose(read_points(tmp_path / f"moved_{name}", GRID), RAS_POINTS + 0.125, atol=1e-5)
    written = (tmp_path / f"moved_{name}").read_text(encoding="utf-8")
    assert all(text in written for text in ("nasé", "007", '"nasé, L"', "later", "Name;X") if text in FILES[name])


def test_xy_points_are_pixel_coordinates(tmp_path):
    (tmp_path / "a.csv").write_text(" ,X,Y\n1,10,20.5\n")
    for grid in (None, RasterGrid((30, 40, 1), RAS_TO_LPS)):
        file = open_points(tmp_path / "a.csv", grid)
        assert file.points.tolist() == [[-10, -20.5, 0]]
    file.write([[-3, -4, 0]], tmp_path / "b.csv")
    assert (tmp_path / "b.csv").read_text() == ",X,Y\n1,3.0,4.0\n"
    assert read_points(tmp_path / "a.csv", Grid((30, 1, 40), create_affine_matrix(2))).tolist() == [[20, 0, 41]]
    with pytest.raises(InputError, match="two coordinates, but their image is 3-D"):
        read_points(tmp_path / "a.csv", GRID)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "1,2,3\n", "no row names the columns"),
        ("a.csv", "x,y,z\n1,2,\n", "line 2 has '' for a coordinate"),
        ("a.csv", "x,y,z\n1,nan,3\n", "line 2 has 'nan'"),
        ("a.csv", "x;y;z\n1,5;2;1.206\n", "both points and commas"),
        ("a.csv", "x,y,z,t\n1,2,3,0\n", "how ANTs writes LPS"),
        ("a.csv", "name,x,y,z\na,1,2,3\nTotal,1,2,3\n", "line 3, 'Total', is a summary"),
        ("a.csv", 'x,y,z,name\n1,2,3,"left\n4,5,6,right\n', "line 2 has a quote"),
        ("a.csv", 'x,y,z,name\n1,2,3,a\n4,5,6,"\n7,8,9,"\n', "line 3 has a quote"),
        ("a.csv", 'x,y,z,name\n1,2,3,"a\n4,5,6,b"\n', "line 2 has a quote"),
        ("a.csv", 'site,rater,x,y,z,weight\n",",1,2,3,4\n', "line 2 has a quote"),
        ("a.csv", "x,y,z\n1,2,3\nz,y,x\n6,5,4\n", "line 3 is a second header, which differs from line 1"),
        ("a.csv", "r,a,s\n1,2,3\nl,p,s\n6,5,4\n", "line 3 is a second header"),
        ("a.csv", "x,y,z\n1,2,3\nx (px),y (px),z (px)\n6,5,4\n", "line 3 is a second header"),
        ("a.csv", "1,2,3\nx,y,z\n4,5,6\n", "line 1 has data above the header on line 2"),
        ("a.csv", "x (px),y (px),z (px)\n1,2,3\n", "line 1 gives x in 'px', but x,y,z are mm"),
        ("a.csv", "x,y,z [um]\n1,2,3\n", "line 1 gives z in 'um'"),
        ("a.csv", "x (mm),y (mm)\n1,2\n", "line 1 gives x in 'mm', but x,y are voxel indices"),
        ("a.csv", "l,p,s,defined\n1,2,3,maybe\n", "line 2 has 'maybe' under 'defined'"),
        ("a.fcsv", "0,1,2,3,0,0,0,1,1,1,0,F,,,7,0\n", "line 1 has the unknown position status '7'"),
        ("a.fcsv", "# columns = id,z,y,x\n0,1,2,3\n", "x,y,z must follow the ID"),
        ("a.fcsv", "# CoordinateSystem = LPS\n0,1,2,3\n# CoordinateSystem = 0\n1,1,2,3\n", "2 coordinate systems"),
        ("a.json", '{"markups": [{"controlPoints": [{"position": [null, 2, 3]}]}]}', "point 1 has the position .null"),
        ("a.json", '{"markups": [{"controlPoints": [{"position": [NaN, 2, 3]}]}]}', "point 1 has the position .NaN"),
        ("a.json", '{"markups": [{"controlPoints": [{"Position": [1, 2, 3]}]}]}', "Write 'position' once"),
        ("a.txt", "point\n3\n1 2 3\n", "'3', but 1 lines follow"),
        ("a.txt", "point\n2\n1 2 3\n4 5\n", "line 4 has 2 values"),
        ("a.txt", "index\n1\n1 2 3\n", "voxel indices"),
        ("a.fcsv", "# CoordinateSystem = LPS\n", "no points"),
        ("a.mrk.json", '{"markups": [', "cannot be read as a point file"),
    ],
)
def test_read_points_reports_invalid_file(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        read_points(tmp_path / name)


def format_slicer_points(suffix, is_placed):
    """Format the RAS points (n, 10, 20) for n = 1, 2, ... as 3D Slicer does, with unplaced ones at the origin."""
    rows = [((-n, -10, 20) if flag else (0, 0, 0), flag) for n, flag in enumerate(is_placed, 1)]
    if suffix == "csv":
        return "label,l,p,s,defined\n" + "".join(f"F,{x},{y},{z},{flag}\n" for (x, y, z), flag in rows)
    if suffix == "fcsv":
        lines = [f"1,{x},{y},{z},0,0,0,1,1,1,0,F,,,{2 * flag},0\n" for (x, y, z), flag in rows]
        return "# CoordinateSystem = LPS\n" + "".join(lines)
    points = [{"position": position, "positionStatus": "Defined" if flag else "missing"} for position, flag in rows]
    return json.dumps({"markups": [{"type": "Fiducial", "coordinateSystem": "lps", "controlPoints": points}]})


@pytest.mark.parametrize("suffix", ["csv", "fcsv", "mrk.json"])
def test_read_point_pairs_skips_unplaced_point_on_both_sides(tmp_path, suffix):
    fixed, moving, moved = (tmp_path / f"{name}.{suffix}" for name in ("fixed", "moving", "moved"))
    fixed.write_text(format_slicer_points(suffix, (1, 0, 1, 1)))
    moving.write_text(format_slicer_points(suffix, (1, 1, 0, 1, 0)))
    assert read_points(fixed).tolist() == [[1, 10, 20], [3, 10, 20], [4, 10, 20]]
    for points in read_point_pairs((fixed, moving), (None, None)):
        assert points.tolist() == [[1, 10, 20], [4, 10, 20]]

    open_points(fixed).write(read_points(fixed) + 0.5, moved)
    actual, indices = read_point_pairs((moved, np.arange(12).reshape(4, 3) // 3), (None, None))
    assert (actual[:, 0].tolist(), indices[:, 0].tolist()) == ([1.5, 3.5, 4.5], [0, 2, 3])
    with pytest.raises(InputError, match="has 4 points but an array has 3"):
        read_point_pairs((fixed, np.ones((3, 3))), (None, None))
    moving.write_text(format_slicer_points(suffix, (0, 1, 0, 0)))
    with pytest.raises(InputError, match="No point is placed in both"):
        read_point_pairs((fixed, moving), (None, None))


def test_read_point_pairs_rejects_non_finite_array():
    with pytest.raises(InputError, match="1 non-finite values"):
        read_point_pairs(([[1, 2, 3]], [[None, 2, 3]]), (None, None))


def test_read_points_accepts_multiline_note_repeated_header_and_matching_units(tmp_path):
    (tmp_path / "a.csv").write_text(
        'i (px),j (px),k (px),note\n1,4,-1,"a, b\nc"\nI (px),J (px),K (px),Note\n12,-25,402,5" tip'
    )
    np.testing.assert_allclose(read_points(tmp_path / "a.csv", GRID), RAS_POINTS)


@pytest.mark.parametrize(("space", "signs"), [("", (-1, -1, 1)), ("SPACE=RAS", (1, 1, 1))])
def test_stl_is_lps_unless_header_declares_ras(tmp_path, space, signs):
    corners = np.array([[1, 2, 3], [2, 2, 3], [1, 3, 3]])
    facet = "".join(f"vertex {x} {y} {z}\n" for x, y, z in corners)
    (tmp_path / "a.stl").write_text(
        f"solid Doe {space}\nfacet normal 0 0 1\nouter loop\n{facet}endloop\nendfacet\nendsolid"
    )
    surface = open_surface(tmp_path / "a.stl")
    np.testing.assert_array_equal(surface.points, corners * signs)
    rotated = corners[:, [2, 0, 1]]
    surface.write(rotated * signs, tmp_path / "b.stl")
    header, *values = struct.unpack("<80sI12fH", content := (tmp_path / "b.stl").read_bytes())
    assert values == [1, 1, 0, 0, *rotated.ravel(), 0] and b"Doe" not in header
    np.testing.assert_array_equal(open_surface(tmp_path / "b.stl").points, rotated * signs)
    (tmp_path / "b.stl").write_bytes(content[:-9])
    with pytest.raises(InputError, match="not a complete STL"):
        open_surface(tmp_path / "b.stl")


def test_freesurfer_gifti_is_converted_to_scanner_coordinates_once(oblique_grid, tmp_path):
    volume = nib.MGHImage(np.zeros(oblique_grid.shape, np.uint8), oblique_grid.affine).header
    metadata = {
        f"VolGeom{voxel_axis}_{world_axis}": str(volume["Mdc"][i, j])
        for i, voxel_axis in enumerate("XYZ")
        for j, world_axis in enumerate("RAS")
    }
    metadata |= {
        f"VolGeomC_{world_axis}": str(coordinate)
        for world_axis, coordinate in zip("RAS", volume["Pxyz_c"], strict=True)
    }
    vertices, faces = np.float32([[1, 2, 3], [9, 2, 3], [1, 7, 4]]), np.int32([[0, 1, 2]])
    arrays = [
        nib.gifti.GiftiDataArray(vertices, "pointset", meta={**metadata, "AnatomicalStructurePrimary": "CortexLeft"}),
        nib.gifti.GiftiDataArray(faces, "triangle"),
    ]
    nib.GiftiImage(darrays=arrays).to_filename(tmp_path / "a.surf.gii")
    expected = nib.affines.apply_affine(volume.get_vox2ras() @ np.linalg.inv(volume.get_vox2ras_tkr()), vertices)

    surface = open_surface(tmp_path / "a.surf.gii", oblique_grid)
    np.testing.assert_allclose(surface.points, expected, atol=1e-4)
    surface.write(surface.points + 1, tmp_path / "b.surf.gii")
    np.testing.assert_allclose(open_surface(tmp_path / "b.surf.gii").points, expected + 1, atol=1e-4)
    moved = nib.load(tmp_path / "b.surf.gii")
    assert np.array_equal(moved.agg_data("triangle"), faces)
    assert dict(moved.darrays[0].meta) == {"AnatomicalStructurePrimary": "CortexLeft"}
