"""The public names at run time. typed_program.py checks their types."""

import subprocess
import sys

import pytest

import transmorph as tm

PUBLIC_NAMES = """
    Affine BSpline Dense Grid Image ImagePair InputError Linear Polynomial Projective
    RegistrationDataModule RegistrationModule Result Stage StageResult Transform
    apply compare convert create_network evaluate fuse integrate label load_model losses measure motion read_image
    read_transform register resample save_model segment template warp write_image write_transform
"""


def test_public_names_are_exported_and_documented():
    assert dir(tm) == sorted(tm.__all__) == PUBLIC_NAMES.split()
    for name in tm.__all__:
        assert getattr(tm, name).__name__.rpartition(".")[2] == name
        assert getattr(tm, name).__doc__, name


def test_unknown_name_raises_attribute_error():
    with pytest.raises(AttributeError, match="regitser"):
        tm.regitser  # noqa: B018


def test_package_import_loads_no_heavy_library():
    script = "import sys, transmorph; print(transmorph.InputError.__name__, *{'numpy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["InputError"]
