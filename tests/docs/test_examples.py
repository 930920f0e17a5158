"""Run each page's shell and Python blocks in order, in a directory of synthetic files (sample_files.py).

For speed, sweep jobs and cohort cases run in this process, training uses the small network size for two steps and one
validation, sweep jobs skip the affine alignment, a template takes one round, and the demo's template has 4 mm voxels.
"""

import ast
import contextlib
import io
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

import transmorph as tm
from tests.docs.pages import PAGES, ROOT, get_code_blocks, get_code_spans
from tests.docs.reference import COMMANDS, HYDRA_COMMANDS
from tests.docs.sample_files import write_sample_files
from transmorph.cli.main import main

# A matching command or Python statement is not executed, but its transmorph arguments are validated.
NOT_RUN = re.compile(
    r"""^(pip|git|make|ants[A-Z]\S*)\s    # installation and ANTs
    | pytest | benchmarks | tests\.docs   # the tests and the benchmarks
    | slurm | sbatch                      # a cluster
    | cuda | devices=                     # a GPU
    | --interactive                       # a display
    """,
    re.VERBOSE,
)
_SCRIPT_SOURCES = "".join(
    path.read_text("utf-8") for path in (*ROOT.glob("benchmarks/**/*.py"), ROOT / "examples/train.sbatch")
)
NON_CLI_OPTIONS = {"--config-dir", "--version", *re.findall(r"--[a-z-]+", _SCRIPT_SOURCES)}
SMALLER_SWEEPS = {
    override.partition("=")[0]: override
    for override in ("data.fold_count=2", "data.fold=0", "hydra.sweeper.n_trials=1")
}
DATA_LANGUAGES = ("csv", "json", "text", "yaml")
REGISTER_COMMAND = "transmorph register fixed.nii.gz moving.nii.gz"
RIGID_COMMAND = f"{REGISTER_COMMAND} --stages rigid -o"
# Commands that create the results which a page's examples read.
SETUP_COMMANDS = {
    "docs/guides/apply.md": [
        f"{REGISTER_COMMAND} -o result",
        "transmorph motion bold.nii.gz -o moco",
        *(f"{RIGID_COMMAND} {name}" for name in ("bold_to_t1", "t1_to_atlas", "a_to_atlas", "b_to_atlas")),
    ],
    "docs/guides/compare.md": ["transmorph register --pairs cases.csv --stages moments -o results"],
    "docs/guides/evaluate.md": [
        f"{REGISTER_COMMAND} -o result",
        "transmorph register --pairs cases.csv --stages rigid -o results",
    ],
    "docs/reference/transforms.md": [f"{REGISTER_COMMAND} -o result", f"{RIGID_COMMAND} rigid"],
}


@pytest.fixture(scope="session")
def sample_directory(tmp_path_factory):
    with contextlib.chdir(directory := tmp_path_factory.mktemp("sample_files")):
        write_sample_files()
    return directory


@pytest.fixture
def working_directory(sample_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(sample_directory, tmp_path, dirs_exist_ok=True))
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    monkeypatch.setattr(
        "transmorph.cli.hydra.sweep.run_in_workers", lambda train_function, config, *_: train_function(config)
    )
    register = tm.register
    monkeypatch.setattr(tm, "register", lambda *images, **options: register(*images, **options | {"workers": 0}))
    monkeypatch.setattr(tm, "template", partial(tm.template, rounds=1))


@pytest.mark.parametrize("page", [page for page in PAGES if get_code_blocks(page)])
def test_code_blocks_run(page, working_directory):
    namespace = {"tm": tm}
    for language, text in [("sh", "\n".join(SETUP_COMMANDS.get(page, ()))), *get_code_blocks(page)]:
        if language == "python":
            for statement in ast.parse(text).body:
                run_statement(statement, namespace)
        elif language not in DATA_LANGUAGES:
            assert language == "sh"
            run_lines(text)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page != "CHANGELOG.md"]
)  # The changelog names removed options.
def test_inline_commands_are_valid(page):
    for span in get_code_spans(page):
        if re.match(r"python |transmorph \w|train\.py |infer\.py |benchmarks/", span):
            # Uppercase words and ellipses are placeholders.
            validate_command(
                [word for word in shlex.split(span) if not re.search(r"(^|=)[A-Z]+$|\.\.\.", word)], is_complete=False
            )
        elif span.startswith("--"):
            assert set(re.findall(r"--[a-z-]+", span)) <= NON_CLI_OPTIONS.union(*map(get_flags, COMMANDS))


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("transmorph apply absent a.png -o c.png", "absent"),
        ("python train.py data.subjects=subjects.csv out=run rate=1", "no option rate"),
        ("greedy -d 3", "Unknown program"),
        ("transmorph register a b -o c --clusters slurm", "--clusters"),
        ("torchrun train.py devices=2 gpus=2", "no option gpus"),
    ],
)
def test_invalid_example_fails(line, expected_message, working_directory):
    with pytest.raises(AssertionError, match=expected_message):
        run_lines(line)


def run_lines(text):
    for line in text.replace("\\\n", " ").splitlines():
        if words := shlex.split(line, comments=True):
            validate_command(words) if NOT_RUN.search(" ".join(words)) else run_command(line)


def run_statement(statement, namespace):
    source = ast.unparse(statement)
    print(">>>", source)
    if not NOT_RUN.search(source):
        return exec(compile(source, "<the page>", "exec"), namespace)
    for call in (node for node in ast.walk(statement) if isinstance(node, ast.Call)):
        if command := COMMANDS.get(ast.unparse(call.func).removeprefix("tm.")):
            assert {keyword.arg for keyword in call.keywords} <= {option.name for option in command.params}


def run_command(line):
    print("$", line)
    # Bash splits the line, so that quoting, brace expansion and globbing match a user's shell.
    words = subprocess.check_output(["bash", "-c", rf"printf '%s\0' {line}"], text=True).split("\0")[:-1]
    while "=" in words[0]:
        name, value = words.pop(0).split("=", 1)
        sys.path[:0] = [str(Path(value).resolve())] * (name == "PYTHONPATH")
    words = words[words[0] == "python" :]
    assert words[0] in ("transmorph", "train.py", "infer.py"), f"Unknown program {words[0]!r}. Add it to NOT_RUN."
    with patch_template_resolution() if words[1] == "demo" else contextlib.nullcontext():
        call_cli(add_speed_overrides(words))
    for output_path in re.findall(r"(?:\s-o |\sout=)(\S+)", " ".join(words)):
        assert Path(output_path).exists()


def add_speed_overrides(words):
    command = words[1] if words[0] == "transmorph" else words[0].removesuffix(".py")
    if command == "train":
        words = [word for word in words if not word.startswith(("minutes=", "steps=", "validation.times="))]
        words = [SMALLER_SWEEPS.get(word.partition("=")[0], word) for word in words]
        has_size = any(re.match(r"\+?size=|experiment=(quick|affine)$|\+network\._target_", word) for word in words)
        words += ["data.align=false"] * ("-m" in words) + ["+size=small"] * (not has_size)
        return [*words, "steps=2", "validation.times=1"]
    return words + {"register": ["--workers=0"], "infer": ["workers=0"], "template": ["--rounds=1"]}.get(command, [])


def patch_template_resolution():
    from nilearn import datasets

    loaders = [f"load_mni152{tissue}_template" for tissue in ("", "_gm", "_wm")]
    return mock.patch.multiple(datasets, **{name: partial(getattr(datasets, name), resolution=4) for name in loaders})


def call_cli(words):
    with mock.patch.object(sys, "argv", list(words)), mock.patch.dict(os.environ):
        try:
            main() if words[0] == "transmorph" else runpy.run_path(str(ROOT / words[0]), run_name="__main__")
        except SystemExit as error:
            if error.code:
                raise AssertionError(f"{shlex.join(words)} exited with: {error.code}") from None


def get_flags(command):
    options = COMMANDS[command].params
    return {"--help", "-h", *(flag for option in options for flag in option.opts + option.secondary_opts)}


def validate_command(words, is_complete=True):
    """Validate a command's script paths and transmorph arguments without running it."""
    for script in (word for word in words if re.fullmatch(r"(benchmarks|examples)/\w+\.\w+", word)):
        assert (ROOT / script).exists()
    for module in (word for word in words if re.fullmatch(r"(benchmarks|tests)(\.\w+)+", word)):
        assert (ROOT / module.replace(".", "/")).with_suffix(".py").exists()
    programs = {"transmorph": [], "train.py": ["train"], "infer.py": ["infer"], "examples/train.sbatch": ["train"]}
    program_index = next((index for index, word in enumerate(words) if word in programs), None)
    if (
        program_index is None
        or any(word.startswith("benchmarks") for word in words)
        or words[program_index:] == ["transmorph"]
    ):
        return
    name, *arguments = programs[words[program_index]] + words[program_index + 1 :]
    if name in HYDRA_COMMANDS:
        if "-m" in arguments:  # Validate only the sweep's first job.
            arguments = [re.sub(r"^([^\[{]*?),.*", r"\1", word) for word in arguments if word != "-m"]
        with contextlib.redirect_stdout(io.StringIO()):
            call_cli(["transmorph", name, *arguments, "--cfg", "job"])
    elif not name.startswith("-"):
        unknown_flags = {word.partition("=")[0] for word in arguments if re.match(r"--?[a-z]", word)} - get_flags(name)
        assert not unknown_flags, f"{name} has no options {unknown_flags}."
        if is_complete:
            COMMANDS[name].make_context(name, arguments)
