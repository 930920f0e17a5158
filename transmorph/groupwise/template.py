"""Unbiased template construction, which alternates registration to the mean image with recentering."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from transmorph.errors import InputError
from transmorph.geometry.image import Image
from transmorph.geometry.transform import Affine, Transform, extract_affine
from transmorph.groupwise.average import MeanImageAccumulator
from transmorph.groupwise.centering import (
    FieldRecentering,
    compute_centering_matrix,
    compute_mean_field,
    correct_centering_translation,
    extract_displacement,
)
from transmorph.groupwise.subjects import TemplateSubject, select_reference_subject, sort_by_digest
from transmorph.groupwise.template_grid import compute_template_grid
from transmorph.io.transforms import write_transform
from transmorph.registration.quality.verdict import assess_quality
from transmorph.registration.runner import ProgressCallback, run_stages
from transmorph.solvers.auto.analysis import assume_equal_sharpness
from transmorph.solvers.dense.stage import Dense
from transmorph.solvers.linear.stage import Linear
from transmorph.stage import ImagePair, Stage


class TemplateBuilder:
    """Builds a template on `grid`, and stores each subject's transform from it in the subject's `transform_path`.

    Args:
        subjects: at least two subjects.
        device: the device to register on.
        progress: called with a task label and its completed fraction.
    """

    def __init__(
        self, subjects: Sequence[TemplateSubject], device: torch.device, progress: ProgressCallback | None = None
    ) -> None:
        self.subjects, self.device, self._progress = sort_by_digest(subjects), device, progress
        self._reference = select_reference_subject(self.subjects)
        self.grid = self._reference.grid
        self._is_deformable = False

    @property
    def included_subjects(self) -> list[TemplateSubject]:
        """The subjects that contribute to the template."""
        return [subject for subject in self.subjects if subject.is_included]

    def build_template(self, stages: Sequence[Stage], round_count: int) -> None:
        """Align the subjects linearly to the reference subject, register them to their mean, and assess each.

        Args:
            stages: the registration stages.
            round_count: the number of times that the subjects are registered to their mean.
        """
        last_linear = max((index for index, stage in enumerate(stages) if isinstance(stage, Linear)), default=-1)
        self._register_subjects("initialization", self._reference.read_images(), stages[: last_linear + 1])
        # An early mean has no fine detail to match.
        fast_stages = [replace(stage, quality="fast") if isinstance(stage, Dense) else stage for stage in stages]
        for number in range(1, round_count + 1):
            round_stages = stages if number == round_count else fast_stages
            self._register_subjects(f"round {number}", self._accumulate_mean().compute_mean(), round_stages)
        self._assess_subjects(stages)
        passed = [subject for subject in self.included_subjects if subject.assessment["verdict"] != "failed"]
        # If the majority fails, the verdicts do not identify the outliers.
        if max(len(self.subjects) / 2, 1) < len(passed) < len(self.included_subjects):
            for subject in self.subjects:
                subject.is_included = subject in passed
            self._recenter_template()

    def iterate_subjects(self, progress_label: str) -> Iterator[TemplateSubject]:
        """Iterate over all subjects, reporting progress.

        Args:
            progress_label: the task label for the progress callback.

        Yields:
            Each subject, including the excluded ones.
        """
        for index, subject in enumerate(self.subjects):
            if self._progress:
                self._progress(progress_label, index / len(self.subjects))
            yield subject

    def _register_subjects(
        self, progress_label: str, target: tuple[Image, Image | None], stages: Sequence[Stage]
    ) -> None:
        for subject in self.iterate_subjects(progress_label):
            image, mask = subject.read_images()
            pair = ImagePair(target[0], image, target[1], mask, self.device)
            # The mean is blurred only where the subjects are still misaligned, so do not blur the subject to match it.
            assume_equal_sharpness(pair)
            for stage in stages:
                getattr(stage, "validate_pair", lambda pair: None)(pair)
            try:
                transform, subject.is_included, subject.assessment = run_stages(pair, stages)[0], True, {}
            except InputError as error:
                transform, subject.is_included = pair.initial_transform, False
                subject.assessment = create_failed_verdict(error)
            self._is_deformable |= not isinstance(transform, Affine)
            self._save_transform(subject, transform)
        if len(self.included_subjects) < 2:
            excluded = next(subject for subject in self.subjects if not subject.is_included)
            raise InputError(excluded.assessment["reasons"][0])
        self._recenter_template()

    def _recenter_template(self) -> None:
        included, previous_grid = self.included_subjects, self.grid
        matrices = [subject.matrix for subject in included]
        centering = compute_centering_matrix(matrices, previous_grid)
        if self._is_deformable:  # Otherwise the two matrices of a halfway space must remain mutual inverses.
            centering = correct_centering_translation(centering, matrices, previous_grid)
        grids = [subject.grid for subject in included]
        self.grid = compute_template_grid(grids, [matrix @ centering for matrix in matrices], self._reference.grid)

        def load_displacement(subject: TemplateSubject) -> Image:
            return extract_displacement(subject.load_transform(self.device), previous_grid, self.device)

        if self._is_deformable:
            recenter_field = FieldRecentering(
                self.grid, centering, compute_mean_field(map(load_displacement, included))
            )
        for subject in self.subjects:
            transform: Transform = Affine(subject.matrix @ centering)
            if self._is_deformable:
                transform = recenter_field(load_displacement(subject)).then(transform)
            self._save_transform(subject, transform)

    def _save_transform(self, subject: TemplateSubject, transform: Transform) -> None:
        subject.matrix = extract_affine(transform).matrix
        write_transform(transform, subject.transform_path, self.grid, subject.grid)

    def _accumulate_mean(self) -> MeanImageAccumulator:
        accumulator = MeanImageAccumulator(self.included_subjects, self.grid, self.device)
        for subject in self.included_subjects:
            (image, mask), transform = subject.read_images(), subject.load_transform(self.device)
            accumulator.add_contribution(accumulator.compute_contribution(subject, image, mask, transform))
        return accumulator

    def _assess_subjects(self, stages: Sequence[Stage]) -> None:
        """Assess each subject against the leave-one-out mean, since any image matches its own contribution."""
        accumulator = self._accumulate_mean()
        for subject in self.iterate_subjects("checking"):
            if subject.is_included:
                (image, mask), transform = subject.read_images(), subject.load_transform(self.device)
                contribution = accumulator.compute_contribution(subject, image, mask, transform)
                mean, coverage = accumulator.compute_mean(exclude=contribution)
                try:
                    pair = ImagePair(mean, image, coverage, mask, self.device)
                    subject.assessment = assess_quality(pair, transform, stages)
                except InputError as error:
                    subject.assessment = create_failed_verdict(error)


def create_failed_verdict(error: InputError) -> dict[str, Any]:
    """Create the quality assessment of a registration that could not run.

    Args:
        error: the error that it raised.

    Returns:
        The verdict "failed", with the error message as the reason.
    """
    return {"verdict": "failed", "reasons": [str(error)]}
