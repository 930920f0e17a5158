"""The `transmorph` command."""

import sys
from collections.abc import Callable
from typing import Annotated

import typer

from transmorph import __version__
from transmorph.cli.commands import (
    apply,
    compare,
    convert,
    doctor,
    evaluate,
    fuse,
    label,
    measure,
    motion,
    register,
    segment,
    template,
)
from transmorph.cli.hydra import entry_points
from transmorph.cli.startup import preload_libraries
from transmorph.cli.terminal import handle_errors

_CONTEXT_SETTINGS = {"help_option_names": ["--help", "-h"]}
_COMMANDS: dict[str, Callable[..., None]] = {
    command.__name__: preload_libraries(command)
    for command in (
        register.register,
        apply.apply,
        evaluate.evaluate,
        compare.compare,
        convert.convert,
        motion.motion,
        template.template,
        label.label,
        measure.measure,
        segment.segment,
        fuse.fuse,
        register.demo,
        doctor.doctor,
    )
}
# Registered only to appear in --help. `main` passes their arguments to Hydra unparsed.
_HYDRA_COMMANDS = {"train": entry_points.train, "infer": entry_points.infer}


def _create_app(commands: dict[str, Callable[..., None]]) -> typer.Typer:
    typer_app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    for name, command in commands.items():
        typer_app.command(no_args_is_help=name not in ("demo", "doctor"), context_settings=_CONTEXT_SETTINGS)(command)
    return typer_app


app = _create_app(_COMMANDS | _HYDRA_COMMANDS)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"transmorph {__version__}")
        raise typer.Exit


@app.callback(context_settings=_CONTEXT_SETTINGS)
def _parse_global_options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """Medical image registration, with or without a trained TransMorph network."""


def main() -> None:
    """Run the command that `sys.argv` names."""
    name = sys.argv[1] if len(sys.argv) > 1 else ""
    if name in _HYDRA_COMMANDS:
        return entry_points.run_script(sys.argv[1], sys.argv[2:])
    with handle_errors():
        if name in _COMMANDS:  # Building only this command saves 0.1 s of start-up.
            _create_app({name: _COMMANDS[name]})(sys.argv[2:], prog_name=f"transmorph {name}")
        else:
            app(prog_name="transmorph")
