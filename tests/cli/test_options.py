"""Each option has the same name in every command, in Python and in infer.py."""

import inspect
import pickle
from dataclasses import fields
from importlib.resources import files

import numpy as np
import pytest
import torch
import typer
import yaml
from typer.testing import CliRunner

import transmorph as tm
from transmorph.cli.main import app
from transmorph.errors import InputError
from transmorph.io.datasets.manifests import read_cases, read_subjects
from transmorph.registration.config import RegistrationConfig
from transmorph.workflows.apply.workflow import ApplyOptions
from transmorph.workflows.evaluate.pair import EvaluationInputs
from transmorph.workflows.register.inputs import RegistrationInputs
from transmorph.workflows.register.workflow import RegisterOptions

# `train` and `infer` take Hydra's overrides, and `doctor` neither reads nor writes files.
COMMANDS = {
    name: command
    for name, command in typer.main.get_command(app).commands.items()
    if name not in ("train", "infer", "doctor")
}
# In Python these are elements of list arguments, or separate functions.
COMMAND_LINE_ONLY = {
    "then",
    "extra_atlases",
    "fixed_channel",
    "moving_channel",
    "list_choices",
    "out_option",
    "network",
}


def get_option_names(command):
    return {parameter.name for parameter in COMMANDS[command].params} - COMMAND_LINE_ONLY


@pytest.mark.parametrize("command", sorted(set(COMMANDS) - {"demo"}))
def test_command_options_are_python_keywords(command):
    keywords = inspect.signature(getattr(tm, command)).parameters
    option_classes = {"register": [RegistrationConfig, RegistrationInputs], "evaluate": [EvaluationInputs]}.get(
        command, [RegistrationConfig] * ("options" in keywords)
    )
    assert get_option_names(command) <= {
        *keywords,
        *(field.name for option_class in option_classes for field in fields(option_class)),
    }


def test_typed_options_match_runtime_keywords():
    assert {*ApplyOptions.__annotations__, "transform", "source", "out"} == set(inspect.signature(tm.apply).parameters)
    expected = get_option_names("register") | {"progress", "finished"}
    assert {*RegisterOptions.__annotations__, "fixed", "moving", "pairs", "out"} == expected


def test_infer_config_matches_register_options():
    keys = set(yaml.safe_load((files("transmorph.configs") / "infer.yaml").read_text("utf-8")))
    assert keys - {"defaults", "hydra", "checkpoint"} == get_option_names("register")


@pytest.mark.parametrize("command", COMMANDS)
def test_command_has_common_options(command):
    assert {"-o", "--out", "--overwrite", "--threads"} <= {
        flag for parameter in COMMANDS[command].params for flag in parameter.opts
    }


@pytest.mark.parametrize(
    "command_line", ["register a b", "template a", "label a --atlases b", "measure a b", "motion a"]
)
def test_repeated_stages_option_accumulates(command_line):
    name, *arguments = f"{command_line} -o out --stages rigid,affine --stages dense".split()
    assert list(COMMANDS[name].make_context(name, arguments).params["stages"]) == ["rigid", "affine", "dense"]


@pytest.mark.parametrize("outputs", [[], ["b.nii", "-o", "c.nii"]])
def test_convert_requires_exactly_one_output(outputs):
    assert "Specify the output once" in str(CliRunner().invoke(app, ["convert", __file__, *outputs]).exception)


def test_threads_option_is_scoped_to_one_call():
    thread_counts, original_count = [], torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        tm.apply(tm.Affine(), np.zeros((1, 3)), threads=1, tell=lambda _: thread_counts.append(torch.get_num_threads()))
        assert (thread_counts, torch.get_num_threads()) == ([1], 2)
    finally:
        torch.set_num_threads(original_count)


def test_pickle_volume_error_suggests_convert(tmp_path):
    file = tmp_path / "subject_0.pkl"
    file.write_bytes(pickle.dumps((np.ones((4, 4, 4)),) * 2))
    for read, source in [
        *((tm.read_image, source) for source in (file, tmp_path)),
        *((read_subjects, source) for source in (file, tmp_path, tmp_path / "*.pkl")),
        (read_cases, file),
    ]:
        with pytest.raises(InputError, match=r"subject_0\.pkl: .*`transmorph convert"):
            read(source)
