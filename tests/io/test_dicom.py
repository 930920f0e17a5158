import io
import shutil

import numpy as np
import PIL.Image
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid

import transmorph as tm
from tests.helpers.dicom import DIRECTION_COSINES, create_dataset, write_dicom
from transmorph.errors import InputError, InputWarning
from transmorph.geometry.grid import apply_affine
from transmorph.io.images import read_image, read_labels, write_image

NORMAL = np.cross(DIRECTION_COSINES[:3], DIRECTION_COSINES[3:])
PIXELS = np.random.default_rng(0).integers(0, 30000, (6, 5, 7)).astype(np.uint16)


def create_position_tag(distance_mm):
    return {"ImagePositionPatient": ((10, 20, 30) + NORMAL * distance_mm).round(4).tolist()}


def convert_index_to_lps(image, index):
    return apply_affine(image.grid.affine, index) * (-1, -1, 1)


def test_read_dicom_matches_itk_for_shuffled_series(tmp_path):
    for index, name in enumerate("dbfaec"):
        write_dicom(
            tmp_path / "scan" / name, PIXELS[index], InstanceNumber=9 - index, **create_position_tag(2.5 * index)
        )
    oracle = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path / "scan")))
    shutil.copy(tmp_path / "scan/a", tmp_path / "scan/a - Copy")
    (tmp_path / "README.txt").write_text("Burned with a viewer.")
    image = read_image(tmp_path)
    np.testing.assert_array_equal(image.numpy().T, sitk.GetArrayFromImage(oracle))
    np.testing.assert_allclose(
        convert_index_to_lps(image, (6, 4, 5)), oracle.TransformIndexToPhysicalPoint((6, 4, 5)), atol=1e-4
    )
    write_image(image, tmp_path / "out.nii")
    assert not any(text in (tmp_path / "out.nii").read_bytes() for text in (b"Doe", b"ID4711"))


def test_read_dicom_gantry_tilt_gives_sheared_grid(tmp_path):
    for index in range(3):
        tags = {"ImageOrientationPatient": [1, 0, 0, 0, 0.96, -0.28], "ImagePositionPatient": [0, 0, 3 * index]}
        write_dicom(tmp_path / str(index), PIXELS[index], **tags)
    np.testing.assert_allclose(convert_index_to_lps(read_image(tmp_path), (6, 4, 2)), (3, 8 * 0.96, 6 - 8 * 0.28))


def test_read_dicom_applies_rescale_slope_per_slice(tmp_path):
    slopes = np.array([1, 0.013, 7.5])
    for index, slope in enumerate(slopes):
        write_dicom(
            tmp_path / str(index), PIXELS[index], RescaleSlope=slope, RescaleIntercept=-2, **create_position_tag(index)
        )
    np.testing.assert_allclose(read_image(tmp_path).numpy(), PIXELS[:3].T * slopes - 2, rtol=1e-6)


@pytest.mark.parametrize("offsets", [(0, 3, 6), (30, 33, 36), (0, -3, -6)])
def test_read_dicom_applies_dose_scaling_and_frame_offsets(tmp_path, offsets):
    tags = {
        "DoseGridScaling": 1e-3,
        "GridFrameOffsetVector": list(offsets),
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
    }
    write_dicom(tmp_path / "dose.dcm", PIXELS[:3], SOPClassUID=uid.RTDoseStorage, **tags, **create_position_tag(0))
    dose = read_image(tmp_path / "dose.dcm")
    for frame, offset in enumerate(offsets):
        index = apply_affine(dose.grid.world_to_voxel, (-10, -20, 30 + offset - offsets[0]))
        np.testing.assert_allclose(dose.numpy()[..., round(index[2])], PIXELS[frame].T * 1e-3, rtol=1e-6)
        np.testing.assert_allclose(index, (0, 0, round(index[2])), atol=1e-9)


def test_read_dicom_stacks_repeated_positions_and_rejects_uneven_repeats(tmp_path):
    for index in range(6):
        write_dicom(
            tmp_path / str(9 - index),
            PIXELS[index],
            InstanceNumber=index,
            RepetitionTime=800,
            **create_position_tag(index % 3),
        )
    series = read_image(tmp_path)
    np.testing.assert_array_equal(series.numpy().T, PIXELS.reshape(2, 3, 5, 7))
    assert series.time_step == 0.8
    (tmp_path / "9").unlink()
    with pytest.raises(InputError, match="repeat unevenly, from 1 to 2"):
        read_image(tmp_path)


@pytest.mark.parametrize("compressed", [False, True])
def test_read_enhanced_dicom_uses_per_frame_position_time_and_slope(tmp_path, compressed):
    frames = [
        create_dataset(
            PlanePositionSequence=[create_dataset(**create_position_tag(2 * (index // 2)))],
            FrameContentSequence=[create_dataset(TemporalPositionIndex=2 - index % 2)],
            PixelValueTransformationSequence=[create_dataset(RescaleSlope=index + 1, RescaleIntercept=0)],
        )
        for index in range(6)
    ]
    shared_groups = [create_dataset(PixelMeasuresSequence=[create_dataset(PixelSpacing=[3, 4])])]
    path = tmp_path / "enhanced.dcm"
    write_dicom(path, PIXELS, PerFrameFunctionalGroupsSequence=frames, SharedFunctionalGroupsSequence=shared_groups)
    if compressed:
        dataset, streams = pydicom.dcmread(path), []
        for pixels in PIXELS:
            PIL.Image.fromarray(pixels).save(stream := io.BytesIO(), "JPEG2000", no_jp2=True)
            streams.append(stream.getvalue())
        dataset.PixelData, dataset.file_meta.TransferSyntaxUID = (
            pydicom.encaps.encapsulate(streams),
            uid.JPEG2000Lossless,
        )
        dataset.save_as(path)
    image = read_image(path)
    np.testing.assert_array_equal(image.numpy().T, (PIXELS * np.arange(1, 7)[:, None, None])[[[1, 3, 5], [0, 2, 4]]])
    np.testing.assert_allclose(image.grid.spacing, (4, 3, 2))


def test_read_dicom_radiograph_without_position_uses_imager_spacing(tmp_path):
    write_dicom(
        tmp_path / "xray", PIXELS[0], ImageOrientationPatient=None, PixelSpacing=None, ImagerPixelSpacing=[0.2, 0.1]
    )
    np.testing.assert_allclose(convert_index_to_lps(read_image(tmp_path / "xray"), (6, 4, 0)), (0.6, 0.8, 0))


def test_read_dicom_rejects_missing_or_truncated_slice(tmp_path):
    for index in range(5):
        write_dicom(tmp_path / str(index), PIXELS[index], **create_position_tag(2 * index))
    content = (tmp_path / "4").read_bytes()
    for length, message in ((len(content) - 20, "shorter than the header"), (400, "not a complete DICOM image")):
        (tmp_path / "4").write_bytes(content[:length])
        with pytest.raises(InputError, match=f"/4: .*{message}"):
            read_image(tmp_path)
    (tmp_path / "4").unlink(), (tmp_path / "2").unlink()
    with pytest.raises(InputError, match="uneven slice spacing: the gaps run from 2 to 4 mm"):
        read_image(tmp_path)


def test_read_dicom_lists_series_and_selects_one(tmp_path):
    for number, description in ((3, "T1 pre"), (7, "T1 post")):
        tags = {"SeriesInstanceUID": f"1.2.{number}", "SeriesNumber": number, "SeriesDescription": description}
        write_dicom(tmp_path / f"{number}.dcm", PIXELS[number // 2], **tags, **create_position_tag(0))
    with pytest.raises(InputError, match=r"contains 2 series.*\n  3  CT  T1 pre .*\n  7  CT  T1 post") as caught:
        read_image(tmp_path)
    assert "Doe" not in str(caught.value)
    for selector in (7, "7", "t1 POST", "1.2.7"):
        np.testing.assert_array_equal(read_image(tmp_path, series=selector).numpy()[..., 0], PIXELS[3].T)
    with pytest.raises(InputError, match="no series match 'T2'"):
        read_image(tmp_path, series="T2")


@pytest.mark.parametrize(
    ("tags", "message"),
    [({"ImageType": ["ORIGINAL", "PRIMARY", "MOSAIC"]}, "mosaic"), ({"NumberOfFrames": 2**30}, r"limit of 2\^31")],
)
def test_read_dicom_rejects_mosaic_and_oversized_image(tmp_path, tags, message):
    write_dicom(tmp_path / "a.dcm", PIXELS[0], **tags, **create_position_tag(0))
    with pytest.raises(InputError, match=message):
        read_image(tmp_path / "a.dcm")


@pytest.mark.parametrize("size", [0, 60, 131, 140, 180])
def test_read_dicom_rejects_last_slice_with_truncated_header(tmp_path, size):
    for index in range(4):
        write_dicom(tmp_path / f"IM{index + 7}", PIXELS[index], **create_position_tag(index))
    (tmp_path / "LOCKFILE").touch()
    assert read_image(tmp_path).grid.shape[2] == 4
    (tmp_path / "IM10").write_bytes((tmp_path / "IM10").read_bytes()[:size])
    with pytest.raises(InputError, match="IM10"):
        read_image(tmp_path)


@pytest.mark.parametrize("tag", ["FrameReferenceTime", "AcquisitionTime", "ImageIndex"])
def test_read_dicom_sorts_by_time_before_instance_number(tmp_path, tag):
    for index in range(3):
        value = f"10000{index}" if tag == "AcquisitionTime" else index + 1
        write_dicom(
            tmp_path / str(index), PIXELS[index], InstanceNumber=3 - index, **{tag: value}, **create_position_tag(0)
        )
    np.testing.assert_array_equal(read_image(tmp_path).numpy()[:, :, 0].T, PIXELS[:3])


def test_evaluate_selects_dicom_series(tmp_path):
    for number, index in np.ndindex(2, 3):
        tags = {"SeriesInstanceUID": f"1.2.{number}", "SeriesNumber": number}
        write_dicom(tmp_path / f"{number}_{index}", PIXELS[3 * number + index], **tags, **create_position_tag(index))
    same_series, other_series = (
        tm.evaluate(fixed=tmp_path, moving=tmp_path, fixed_series=0, moving_series=number) for number in (0, 1)
    )
    assert same_series["mutual_information"] > other_series["mutual_information"]


@pytest.mark.parametrize(
    ("trigger_times", "acquisition_times", "expected_order"),
    [
        ((152.5, 147.5, 155, 150), ("115958", "115959", "120000", "120001"), [0, 1, 2, 3]),
        ((0, 400, 10, 410), ("120000.0", "120000.4", "120000.8", "120001.2"), [0, 1, 2, 3]),
        ((600, 0, 400, 200), ("120000",) * 4, [1, 3, 2, 0]),
        ((600, 0, 400, 200), ("115959.8", "115959.9", "120000.0", "120000.1"), [1, 3, 2, 0]),
    ],
    ids=["perfusion", "real_time", "cine", "cine_with_reconstruction_times"],
)
def test_read_gated_dicom_sorts_by_phase_only_within_one_beat(
    tmp_path, trigger_times, acquisition_times, expected_order
):
    for index in range(4):
        tags = {"TriggerTime": trigger_times[index], "AcquisitionTime": acquisition_times[index]}
        write_dicom(tmp_path / str(9 - index), PIXELS[index], **tags, **create_position_tag(0))
    np.testing.assert_array_equal(read_image(tmp_path).numpy()[:, :, 0].T, PIXELS[expected_order])


def write_segmentation(path, frames, slice_spacing=2.5, **tags):
    """Write a bit-packed DICOM SEG. `frames` holds (segment number, slice index, mask), at 2.5 mm per slice."""
    groups = [
        create_dataset(
            PlanePositionSequence=[create_dataset(**create_position_tag(2.5 * index))],
            SegmentIdentificationSequence=[create_dataset(ReferencedSegmentNumber=number)],
        )
        for number, index, _ in frames
    ]
    masks = np.array([mask for _, _, mask in frames], np.uint8)
    bit_tags = {"BitsAllocated": 1, "BitsStored": 1, "HighBit": 0, "PixelData": pydicom.pixels.pack_bits(masks > 0)}
    defaults = {"SegmentationType": "BINARY", "SpacingBetweenSlices": slice_spacing} | ({} if tags else bit_tags)
    tags = {"SOPClassUID": uid.SegmentationStorage, "PerFrameFunctionalGroupsSequence": groups} | defaults | tags
    write_dicom(path, masks.astype(np.uint16), **tags)


@pytest.mark.parametrize("slice_spacing", [2.5, None, 4])
def test_read_dicom_segmentation_gives_segment_numbers(tmp_path, slice_spacing):
    expected = np.array([0, 2, 7])[PIXELS % 3]
    expected[2:4], expected[5][expected[5] == 2] = 0, 0
    frames = [(number, index, expected[index] == number) for number in (7, 2) for index in range(6)]
    write_segmentation(tmp_path / "seg.dcm", [frame for frame in frames if frame[2].any()], slice_spacing)
    labels = read_labels(tmp_path / "seg.dcm")
    np.testing.assert_array_equal(labels.numpy().T, expected)
    expected_position = create_position_tag(12.5)["ImagePositionPatient"]
    np.testing.assert_allclose(convert_index_to_lps(labels, (0, 0, 5)), expected_position, atol=1e-4)


def test_read_dicom_segmentation_rejects_overlap_and_fractions(tmp_path):
    mask, path = PIXELS[0] % 2, tmp_path / "seg.dcm"
    write_segmentation(path, [(1, 0, mask), (3, 0, mask)])
    with pytest.raises(InputError, match="segments 1 and 3 overlap"):
        read_labels(path)
    tags = {"SegmentationType": "FRACTIONAL", "MaximumFractionalValue": 255}
    write_segmentation(path, [(4, 0, 255 * mask), (5, 0, 255 - 255 * mask)], **tags)
    np.testing.assert_array_equal(read_labels(path).numpy()[..., 0].T, 5 - mask)
    write_segmentation(path, [(4, 0, 128 * mask), (4, 1, mask)], **tags)
    with pytest.raises(InputError, match="segment 4 of this FRACTIONAL segmentation contains fractions"):
        read_labels(path)
    write_segmentation(path, [(0, 0, 9 * mask), (0, 1, mask)], SegmentationType="LABELMAP")
    np.testing.assert_array_equal(read_labels(path).numpy().T, [9 * mask, mask])


@pytest.mark.parametrize(
    ("pixels", "tags"),
    [
        (PIXELS[0], {}),
        (PIXELS[0] % 4096, {"BitsStored": 12, "HighBit": 11, "RescaleSlope": 2, "RescaleIntercept": -10}),
        (PIXELS[0].astype(np.int16) - 9000, {}),
    ],
)
def test_read_dicom_inverts_monochrome1_like_itk(tmp_path, pixels, tags):
    write_dicom(path := tmp_path / "a.dcm", pixels, PhotometricInterpretation="MONOCHROME1", **tags)
    np.testing.assert_array_equal(read_image(path).numpy().T, sitk.GetArrayFromImage(sitk.ReadImage(path)))


@pytest.mark.parametrize("bit_depth", [12, 16])
def test_read_dicom_applies_modality_lut(tmp_path, bit_depth):
    table = create_dataset()
    table.add_new("LUTDescriptor", "US", [4, 2, bit_depth])
    table.add_new("LUTData", "OW", np.array([5, 50, 500, 4000], "<u2").tobytes())
    pixels = np.arange(8, dtype=np.uint16).reshape(2, 4)
    write_dicom(tmp_path / "a.dcm", pixels, ModalityLUTSequence=[table], RescaleSlope=3, RescaleIntercept=1)
    assert read_image(tmp_path / "a.dcm").numpy().T.ravel().tolist() == [5, 5, 5, 50, 500, 4000, 4000, 4000]


def test_read_dicom_uses_spacing_of_spatial_ultrasound_regions(tmp_path):
    def create_region(spatial_format, x_unit, delta_x):
        units = {"PhysicalUnitsXDirection": x_unit, "PhysicalUnitsYDirection": 3}
        return create_dataset(RegionSpatialFormat=spatial_format, PhysicalDeltaX=delta_x, PhysicalDeltaY=0.03, **units)

    path, regions = tmp_path / "a.dcm", [create_region(2, 4, 0.004), create_region(1, 3, 0.02)]
    write_dicom(path, PIXELS[0], PixelSpacing=None, SequenceOfUltrasoundRegions=regions)
    np.testing.assert_allclose(read_image(path).grid.spacing[:2], (0.2, 0.3))
    write_dicom(path, PIXELS[0], PixelSpacing=None, SequenceOfUltrasoundRegions=[*regions, create_region(1, 3, 0.01)])
    with pytest.raises(InputError, match="regions have different pixel spacings"):
        read_image(path)


def test_read_dicom_treats_zero_pixel_spacing_as_missing(tmp_path):
    write_dicom(path := tmp_path / "a.dcm", PIXELS[0], PixelSpacing=[0, 0], ImagerPixelSpacing=[0.2, 0.1])
    np.testing.assert_allclose(read_image(path).grid.spacing[:2], (0.1, 0.2))
    write_dicom(path, PIXELS[0], PixelSpacing=[0, 0])
    with pytest.warns(InputWarning, match=r"a\.dcm: .*no positive pixel spacing"):
        np.testing.assert_allclose(read_image(path).grid.spacing, sitk.ReadImage(path).GetSpacing())


@pytest.mark.parametrize(
    ("sop_class", "message"),
    [
        ("1.3.46.670589.11.0.0.12.2", r"\(1\.3\.46\.670589\.11\.0\.0\.12\.2\), but it has no pixel data"),
        (uid.MRSpectroscopyStorage, r"\(MR Spectroscopy\), but it has no pixel data"),
        (uid.RTStructureSetStorage, "RTSTRUCT.*contours"),
    ],
)
def test_read_dicom_skips_or_names_object_without_pixels(tmp_path, sop_class, message):
    for index in range(3):
        write_dicom(tmp_path / f"IM_{index}", PIXELS[index], **create_position_tag(index))
    dataset = create_dataset(
        SOPClassUID=sop_class, SOPInstanceUID="1.2.4", SeriesInstanceUID="1.2.3", Rows=5, Columns=7
    )
    dataset.save_as(tmp_path / "IM_3", implicit_vr=True, enforce_file_format=True)
    np.testing.assert_array_equal(read_image(tmp_path).numpy().T, PIXELS[:3])
    with pytest.raises(InputError, match=message):
        read_image(tmp_path / "IM_3")


def test_read_dicom_rejects_unsupported_photometric_interpretation(tmp_path):
    write_dicom(tmp_path / "a.dcm", PIXELS[0], PhotometricInterpretation="HSV")
    with pytest.raises(InputError, match="PhotometricInterpretation 'HSV'"):
        read_image(tmp_path / "a.dcm")
