"""Synthetic DICOM files."""

import pydicom

DIRECTION_COSINES = [0.6, 0.8, 0, 0, 0, -1]


def create_dataset(**tags):
    dataset = pydicom.Dataset()
    dataset.update(tags)
    return dataset


def write_dicom(path, pixels, **tags):
    """Write 16-bit `pixels` as an oblique CT image with a patient name and ID. `tags` override the defaults."""
    dataset = create_dataset(
        SOPClassUID=pydicom.uid.CTImageStorage,
        SeriesInstanceUID="1.2.3",
        SeriesNumber=1,
        Modality="CT",
        PatientName="Doe^Jane",
        PatientID="ID4711",
        ImageOrientationPatient=DIRECTION_COSINES,
        PixelSpacing=[2, 0.5],
    )
    dataset.set_pixel_data(pixels, "MONOCHROME2", 16)
    dataset.update(tags)
    path.parent.mkdir(exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
