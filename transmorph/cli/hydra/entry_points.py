"""The entry points of `train.py` and `infer.py`."""

import argparse
import importlib
import os
import subprocess
import sys

from transmorph.cli.hydra.config_help import format_config_help
from transmorph.cli.terminal import handle_errors
from transmorph.errors import InputError

_INSPECTION_FLAGS = {"--info", "-i", "--hydra-help", "--version"}


def train() -> None:
    """Train a network: experiment=quick data.subjects=SUBJECTS.csv out=DIR minutes=20"""
    run_script("train", sys.argv[1:])


def infer() -> None:
    """Run a trained network: model=FILE fixed=IMAGE moving=IMAGE out=DIR"""
    run_script("infer", sys.argv[1:])


def run_script(script: str, arguments: list[str]) -> None:
    """Run `script`, which is `train` or `infer`, with the command-line `arguments` that follow its name."""
    if script == "train":
        # Idle OpenMP threads spin by default, on the core that a descheduled thread needs. A step has many parallel
        # regions, so one other job slows it many times. OpenMP reads the variable when PyTorch is imported.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    for names in (["--help", "-h"], ["--multirun", "-m"], ["--resolve"]):
        parser.add_argument(*names, action="store_true")
    for names in (["--config-dir", "-cd"], ["--package", "-p"]):
        parser.add_argument(*names)
    parser.add_argument("--cfg", "-c", choices=("job", "hydra", "all"))
    flags, unknown_flags = parser.parse_known_intermixed_args(arguments)
    if flags.help:
        return print(format_config_help(script), end="")
    from omegaconf import OmegaConf

    from transmorph.cli.hydra.compose import CONFIG_MODULE, open_application

    if _INSPECTION_FLAGS & set(unknown_flags):  # Hydra's own command line prints these, and runs no job.
        program = f"import hydra, transmorph; hydra.main('pkg://{CONFIG_MODULE}', '{script}')(lambda config: None)()"
        sys.exit(subprocess.call([sys.executable, "-c", program, *arguments]))
    for flag in (flag.partition("=")[0] for flag in unknown_flags):
        if flag in ("--config-path", "-cp", "--config-name", "-cn"):
            sys.exit(f"Error: {flag} is not supported. For DIR/experiment/NAME.yaml: --config-dir DIR experiment=NAME")
        name = "out" if flag == "-o" else flag.lstrip("-").replace("-", "_")
        sys.exit(f"Error: options are written as name=value, so {name}=... and not {flag}. --help lists them.")
    with handle_errors(), open_application(script, flags) as application:
        config = application.config
        if flags.cfg:
            names = [str(name) for name in config if flags.cfg in ("all", "hydra" if name == "hydra" else "job")]
            node = OmegaConf.select(config, flags.package) if flags.package else OmegaConf.masked_copy(config, names)
            return print(OmegaConf.to_yaml(node, resolve=flags.resolve), end="")
        needs_model = script == "infer" and config.stages is None and not config.preset
        overridden_keys = {override.partition("=")[0] for override in application.task_overrides if "," in override}
        required_keys = ["model"] * (needs_model and "model" not in overridden_keys) + ["out"]
        if missing_keys := [key for key in required_keys if not OmegaConf.select(config, key)]:
            raise InputError(f"Set {' and '.join(f'{key}=...' for key in missing_keys)}; --help lists every option.")
        importlib.import_module(f"transmorph.cli.hydra.{script}").run_application(application)
