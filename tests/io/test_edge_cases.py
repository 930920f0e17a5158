import codecs

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

import transmorph as tm
from transmorph.errors import InputError
from transmorph.geometry.transform import Affine
from transmorph.io.images import read_image, write_image
from transmorph.io.points import open_points
from transmorph.io.transforms import write_transform

VALUES = np.random.default_rng(0).integers(0, 30000, (20, 24, 3, 3)).astype(np.uint16)
VOLUME = tm.Image.from_array(VALUES[..., 0], np.eye(4))


@pytest.mark.parametrize(
    "name",
    [
        "a.tif",
        "a.png",
        "rgb.tif",
        "rgb.png",
        "a.mha",
        "a.mhd",
        "a.nrrd",
        "a.nii",
        "a.nii.gz",
        "a.mgz",
        "t.mat",
        "t.tfm",
        "t.h5",
        "t.lta",
        "t.fsl",
    ],
)
def test_write_on_full_disk_preserves_previous_file(tmp_path, name):
    resource = pytest.importorskip("resource")
    image = tm.Image.from_array(VALUES[:, :, :1, : 3 if "rgb" in name else 1], np.eye(4))

    def write_file():
        if name.startswith("t."):
            write_transform(Affine(), tmp_path / name, VOLUME.grid, VOLUME.grid)
        else:
            write_image(image, tmp_path / name)

    write_file()
    expected = {file: file.read_bytes() for file in tmp_path.iterdir()}
    size, limits = max(map(len, expected.values())), resource.getrlimit(resource.RLIMIT_FSIZE)
    for limit in (size // 2, size - 9, size - 1):
        with pytest.raises(InputError, match="cannot be written"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
            try:
                write_file()
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert {file: file.read_bytes() for file in tmp_path.iterdir()} == expected


@pytest.mark.parametrize("name", ["dose 50%.mhd", "50%s.mhd", "a%d.mhd", "5%s/a.mhd", "5%s.mha", "LIST.mhd"])
def test_write_metaimage_accepts_special_characters_in_path(tmp_path, name):
    for _ in range(2):
        write_image(VOLUME, tmp_path / name)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / name)).T, VOLUME.numpy())
    np.testing.assert_array_equal(read_image(tmp_path / name).numpy(), VOLUME.numpy())


def test_read_metaimage_accepts_percent_sign_in_data_file(tmp_path):
    write_image(VOLUME, header := tmp_path / "a.mhd")
    header.write_text(header.read_text().replace("a.zraw", "50%s%s.zraw"))
    with pytest.raises(InputError, match="missing"):
        read_image(header)
    (tmp_path / "a.zraw").rename(tmp_path / "50%s%s.zraw")
    np.testing.assert_array_equal(read_image(header).numpy(), VOLUME.numpy())


def test_write_metaimage_preserves_data_file_of_other_header(tmp_path):
    write_image(VOLUME, output_path := tmp_path / "k.mhd")
    (tmp_path / "copy.mhd").write_bytes(output_path.read_bytes())
    with pytest.raises(InputError, match=r"this input's k\.zraw"):
        tm.convert(tmp_path / "copy.mhd", output_path, overwrite=True)
    output_path.unlink()
    with pytest.raises(InputError, match="Move it"):
        write_image(VOLUME, output_path)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("suffix", ["nrrd", "mha", "nii"])
def test_convert_does_not_read_colour_image_as_field(tmp_path, suffix, dtype):
    colours = VALUES[:, :, 0].astype(dtype)
    sitk.WriteImage(sitk.GetImageFromArray(colours, isVector=True), source := tmp_path / f"a.{suffix}")
    for name in ("b.nrrd", "b.mha", "b.png"):
        source = tm.convert(source, tmp_path / name)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(sitk.ReadImage(source)), colours)


def test_apply_preserves_int16_tiff_dtype(tmp_path):
    values = VALUES[..., 0].astype(np.int16) - 15000
    sitk.WriteImage(sitk.GetImageFromArray(values.T), source := tmp_path / "a.tif")
    output_path = tm.apply(Affine(), source, tmp_path / "b.tif", reference=source)
    for actual in (sitk.GetArrayFromImage(sitk.ReadImage(output_path)).T, read_image(output_path).numpy()):
        np.testing.assert_array_equal(actual, values, strict=True)


def test_read_image_suppresses_nibabel_log_records(tmp_path, caplog):
    nibabel.save(nibabel.Nifti1Image(VALUES[..., 0], np.eye(4)), path := tmp_path / "a.nii")
    content = path.read_bytes()
    path.write_bytes(content[:80] + np.float32(-1).tobytes() + content[84:])
    read_image(path)
    assert not caplog.records


@pytest.mark.parametrize(
    ("bom", "name", "expected_name"),
    [(b"", b"Sch\xe4del", b"Sch\xe4del"), (codecs.BOM_UTF8, b"a", b"a"), (b"", b"=1+1", b"'=1+1"), (b"", b"-2", b"-2")],
)
def test_write_points_preserves_names_and_escapes_formulas(tmp_path, bom, name, expected_name):
    (tmp_path / "a.csv").write_bytes(bom + b"name,x,y,z\n" + name + b",-1,2,3\n")
    file = open_points(tmp_path / "a.csv")
    file.write(file.points, tmp_path / "b.csv")
    assert (tmp_path / "b.csv").read_bytes() == bom + b"name,x,y,z\n" + expected_name + b",-1.0,2.0,3.0\n"
