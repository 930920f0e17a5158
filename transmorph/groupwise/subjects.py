"""The subjects of a template. Only metadata stays in memory; images and transforms are read from files."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid, apply_affine, create_affine_matrix
from transmorph.geometry.image import Image
from transmorph.geometry.intensity import IntensityStatistics
from transmorph.geometry.transform import DisplacementFieldTransform, Transform, compose_transforms
from transmorph.io.transforms import read_transform
from transmorph.ops.sample import SamplingGrid
from transmorph.preprocessing.pyramid import ImagePyramid

_THUMBNAIL_SIZE = 16  # Voxels per axis.


@dataclass(eq=False)
class TemplateSubject:
    """One subject of a template.

    Attributes:
        read_images: reads the single-channel image and its mask, if any.
        transform_path: the file of the transform from the template to the subject.
        name: the image's name in messages.
        grid: the image's grid.
        intensities: the image's intensity statistics.
        digest: the SHA-256 of the geometry and voxels of the image and the mask.
        thumbnail: a normalized low-resolution vector of the image, for comparing subjects.
        matrix: (4, 4), the affine part of the transform.
        assessment: the quality assessment of the registration.
        is_included: whether the subject contributes to the template.
    """

    read_images: Callable[[], tuple[Image, Image | None]]
    transform_path: Path
    name: str
    grid: Grid
    intensities: IntensityStatistics
    digest: str
    thumbnail: np.ndarray
    matrix: np.ndarray = field(default_factory=lambda: np.eye(4))
    assessment: dict[str, Any] = field(default_factory=dict)
    is_included: bool = True

    @classmethod
    def from_reader(
        cls, read_images: Callable[[], tuple[Image, Image | None]], transform_path: Path
    ) -> "TemplateSubject":
        """Read a subject once to collect its metadata, rejecting an image that cannot be registered.

        Args:
            read_images: reads the single-channel image and its mask, if any.
            transform_path: the file to store the subject's transform in.

        Returns:
            The subject, with an identity `matrix`.
        """
        image, mask = read_images()
        digest = hashlib.sha256()
        for source in filter(None, (image, mask)):
            digest.update(source.grid.affine.tobytes())
            digest.update(source.to_packed()[0].detach().float().cpu().numpy().data)
        thumbnail = _compute_thumbnail(ImagePyramid.from_image(image, mask))
        statistics = image.intensity_statistics[0]
        return cls(read_images, transform_path, image.name, image.grid, statistics, digest.hexdigest(), thumbnail)

    def load_transform(self, device: torch.device) -> Transform:
        """Read the subject's current transform.

        Args:
            device: the device for its displacement fields.

        Returns:
            The map from the template world to the subject's world.
        """
        components = read_transform(self.transform_path).components
        return compose_transforms(
            DisplacementFieldTransform(component.vectors.to(device))
            if isinstance(component, DisplacementFieldTransform)
            else component
            for component in components
        )


def sort_by_digest(subjects: Sequence[TemplateSubject]) -> list[TemplateSubject]:
    """Sort subjects by content, so that neither their input order nor their names affect rounding.

    Args:
        subjects: all 2-D or all 3-D.

    Returns:
        The subjects in ascending order of `digest`.
    """
    for subject in subjects:
        if subject.grid.ndim != subjects[0].grid.ndim:
            raise InputError(
                f"{subjects[0].name} is {subjects[0].grid.ndim}-D but {subject.name} is {subject.grid.ndim}-D. "
                "Pass only 2-D or only 3-D images."
            )
    return sorted(subjects, key=lambda subject: subject.digest)


def select_reference_subject(subjects: Sequence[TemplateSubject]) -> TemplateSubject:
    """Select the target of the initial alignment, which must not be an outlier.

    Args:
        subjects: the candidates.

    Returns:
        The subject whose thumbnail correlates best with the mean thumbnail.
    """
    mean = np.mean([subject.thumbnail for subject in subjects], axis=0)
    return max(subjects, key=lambda subject: round(float(subject.thumbnail @ mean), 6))


def _compute_thumbnail(pyramid: ImagePyramid) -> np.ndarray:
    """Sample a box around the centre of mass, scaled by the radius of gyration, to zero mean and unit norm."""
    pyramid = pyramid.get_level(pyramid.grid.edge_length_mm / _THUMBNAIL_SIZE)
    grid = pyramid.grid
    masked = pyramid.values if pyramid.weight is None else pyramid.values * pyramid.weight
    mass = masked.double().cpu().numpy().ravel() + 1e-12
    points = apply_affine(grid.affine, np.indices(grid.shape).reshape(3, -1).T)
    centre = np.average(points, 0, mass)
    radius = np.average(((points - centre) ** 2).sum(1), weights=mass) ** 0.5
    axes = (np.eye(3) if grid.ndim == 3 else grid.affine[:3, :3] / grid.spacing) * (3 * radius / _THUMBNAIL_SIZE)
    shape = np.where(np.array(grid.shape) > 1, _THUMBNAIL_SIZE, 1)
    matrix = create_affine_matrix(axes, centre - axes @ (shape - 1) / 2)
    values, weight = pyramid.sample_at(SamplingGrid(tuple(shape.tolist()), matrix))
    vector = (values * weight).double().cpu().numpy().ravel()
    return (vector - vector.mean()) / (np.linalg.norm(vector - vector.mean()) + 1e-12)
