"""A damaged text file gives the clean file's values or an InputError, never other values.

Damage that yields another valid file, such as a changed digit or a deleted row, cannot be detected and is not applied.
"""

import json
import random
import re

import numpy as np
import pytest

from transmorph.errors import InputError
from transmorph.geometry.grid import Grid, create_affine_matrix
from transmorph.io.datasets.manifests import read_cases, read_subjects
from transmorph.io.errors import require_file
from transmorph.io.gradient_tables import read_gradient_table
from transmorph.io.points import open_points
from transmorph.io.transforms import read_transform

GRID = Grid((9, 9, 9), create_affine_matrix((0.5, 0.25, -3), (-2, 1, 0)))
TRIAL_COUNT = 150
VALUE_PATTERN = re.compile(r"(?<![\w.])-?\d[\d.]*|\w+\.nii|note")
CONTROL_POINTS = [
    {"position": [1.5, -2, 3], "positionStatus": "defined"},
    {"position": [0, 0, 0], "positionStatus": "undefined"},
    {"position": [4, 5, 6]},
]


def read_point_values(path):
    file = open_points(path, GRID, learn2reg=path.name == "indices.csv")
    return file.points.tolist(), file.unplaced_indices


def read_case_values(path):
    return [(require_file(case.fixed), require_file(case.moving)) for case in read_cases(path)]


def read_subject_values(path):
    return [require_file(subject.image) for subject in read_subjects(path)]


def read_matrix_values(path):
    return read_transform(path, GRID, GRID).matrix.tolist()


def read_gradient_values(path):
    return read_gradient_table(path.with_suffix(".nii"), 4).bvecs.tolist()


# By file name: the reader, the header and the body.
SAMPLES = {
    "points.csv": (read_point_values, "x,y,z,name\n", "1.5,2,3,note\n4,-5,6,note\n7,8,9,note\n"),
    "named.csv": (read_point_values, "site;rater;r;a;s;weight\n", "note;note;1;2;3;1\n" * 2 + "note;note;4;5;6;1\n"),
    "slicer.csv": (read_point_values, "label,l,p,s,defined\n", "note,1,2,3,1\nnote,0,0,0,0\nnote,4,5,6,1\n"),
    "indices.csv": (read_point_values, "", "1,2,3\n4,5.5,6\n7,8,9\n"),
    "elastix_points.txt": (read_point_values, "point\n", "3\n1 2 3\n4 5.5 6\n7 8 9\n"),
    "points.fcsv": (
        read_point_values,
        "# Markups fiducial file version = 5.6\n# CoordinateSystem = LPS\n",
        "".join(f"{n},{n}.5,2,3,0,0,0,1,1,1,0,note,,,{status},0\n" for n, status in enumerate((2, 0, 2))),
    ),
    "points.mrk.json": (
        read_point_values,
        "",
        json.dumps({"markups": [{"coordinateSystem": "RAS", "controlPoints": CONTROL_POINTS}]}, indent=1) + "\n",
    ),
    "cases.csv": (read_case_values, "fixed,moving,comment\n", "a.nii,b.nii,note\na.nii,c.nii,note\nb.nii,c.nii,note\n"),
    "subjects.csv": (read_subject_values, "comment,image\n", "note,a.nii\nnote,b.nii\nnote,c.nii\n"),
    "matrix.fsl": (read_matrix_values, "", "1.1 0.2 0 4\n-0.1 0.9 0.3 -7\n0.05 0 1.2 11\n0 0 0 1\n"),
    "matrix.1D": (read_matrix_values, "# matrices (DICOM-to-DICOM):\n", "1.1 0.2 0 4 -0.1 0.9 0.3 -7 0.05 0 1.2 11\n"),
    "elastix.txt": (
        read_matrix_values,
        '(Transform "EulerTransform")\n',
        "(FixedImageDimension 3)\n(TransformParameters 0.3 -0.2 0.5 1 2 3)\n(CenterOfRotationPoint 3 -4 5)\n"
        '(ComputeZYX "true")\n',
    ),
    "dwi.bvec": (read_gradient_values, "", "0 1 0 0\n0 0 0.6 1\n0 0 -0.8 0\n"),
}


def insert_quotes(header, body, generator):
    for _ in range(generator.randint(1, 2)):
        index = generator.choice([*(match.start() for match in VALUE_PATTERN.finditer(body)), len(body) - 1])
        body = f'{body[:index]}"{body[index:]}'
    return header + body


def insert_character(header, body, generator):
    index = generator.randrange(len(body))
    return header + body[:index] + generator.choice('"?\0\N{REPLACEMENT CHARACTER}') + body[index:]


def replace_values(header, body, generator):
    replacement, matches = generator.choice(['"', '"', "nan", "null", "inf", "?", ""]), VALUE_PATTERN.finditer(body)
    spans = [match.span() for match in matches]
    for start, end in sorted(generator.sample(spans, generator.randint(1, 2)), reverse=True):
        body = body[:start] + replacement + body[end:]
    return header + body


def join_lines(header, body, generator):
    index = generator.choice([match.start() for match in re.finditer("\n", body)])
    return header + body[:index] + body[index + 1 :]


def truncate_last_line(header, body, generator):
    start = body.rfind("\n", 0, -1) + 1
    ends = [index for index in range(start + 1, len(body)) if body[index] in ",; )\n"]
    return header + body[: generator.choice(ends)]


def insert_shuffled_header(header, body, generator):
    cells, lines = re.split("([,;])", header.strip()), body.splitlines(keepends=True)
    cells[::2] = generator.sample(cells[::2], len(cells[::2]))
    lines.insert(generator.randrange(len(lines)), "".join(cells) + "\n")
    return header + "".join(lines)


def swap_letter_case(header, body, generator):
    return generator.choice(
        [(header + body).swapcase(), header + re.sub(r'"\w+"(?!:)', lambda word: word[0].swapcase(), body)]
    )


DAMAGES = (
    insert_quotes,
    insert_character,
    replace_values,
    join_lines,
    truncate_last_line,
    insert_shuffled_header,
    swap_letter_case,
)


@pytest.mark.parametrize("name", SAMPLES)
def test_damaged_file_gives_clean_values_or_input_error(tmp_path, name):
    read_values, header, body = SAMPLES[name]
    for image_name in ("a.nii", "b.nii", "c.nii"):
        (tmp_path / image_name).write_text("x")
    (path := tmp_path / name).write_text(header + body, encoding="utf-8")
    expected, generator, is_rejected = read_values(path), random.Random(name), []
    for trial in range(TRIAL_COUNT):
        path.write_text(text := DAMAGES[trial % len(DAMAGES)](header, body, generator), encoding="utf-8")
        try:
            actual = read_values(path)
        except InputError as error:
            assert str(error).startswith(str(tmp_path)), text
            is_rejected.append(True)
        else:
            assert actual == expected, text
            is_rejected.append(False)
    assert 0 < np.mean(is_rejected) < 1
