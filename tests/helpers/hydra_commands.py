"""`transmorph train` and `transmorph infer` in the test's process."""

import csv
import sys
from pathlib import Path

from transmorph.cli.main import main

SPECIAL_NAME = "Zoë's scans =(a) [1] #2 ~x,y"


def create_command_runner(monkeypatch, capfd, directory):
    """Return a function that runs `transmorph ...` in `directory`, and returns its exit status, stdout and stderr."""
    monkeypatch.chdir(directory)

    def run_main(*arguments):
        monkeypatch.setattr(sys, "argv", ["transmorph", *map(str, arguments)])
        try:
            code = main()
        except SystemExit as system_exit:
            code = system_exit.code
        out, err = capfd.readouterr()
        return (1, out, f"{err}{code}\n") if isinstance(code, str) else (code or 0, out, err)

    return run_main


def assert_rejected(outcome, message):
    status, _, errors = outcome
    assert status == 1
    assert errors.startswith("Error: ")
    assert errors.count("\n") == 1
    assert message in errors


def read_sweep_table(output_directory, name="sweep.csv"):
    with Path(output_directory, name).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
