"""The exceptions and warnings that are reported to users."""

import importlib
import shlex
import sys
from importlib.util import find_spec


class TransmorphError(Exception):
    """The base class of errors with a user-facing message, which commands print without a traceback."""


class InputError(TransmorphError, ValueError):
    """A file or an option is invalid. The message names it, the cause and the remedy."""


class TrainingError(TransmorphError, RuntimeError):
    """Training cannot continue. The message names the step and the cause."""


class InputWarning(UserWarning):
    """An input was accepted, but should be checked."""


class FailedVerdict(TransmorphError):
    """A strict registration ended with the verdict `failed`. Its results are saved."""


def require_extra(extra_name: str, *modules: str) -> None:
    """Raise an `InputError` with the install command if an optional dependency is missing.

    Args:
        extra_name: the name of the extra in `pyproject.toml`.
        modules: the modules that it provides. Each must have the name of its package on PyPI.
    """
    if missing := [module for module in modules if find_spec(module) is None]:
        # Not `pip install transmorph-registration[name]`, because anyone could register that name on PyPI.
        command = shlex.join([sys.executable, "-m", "pip", "install", *missing])
        raise InputError(f"This feature requires the extra `{extra_name}`. Install it: {command}")


def require_monai() -> None:
    """Import MONAI, or raise an `InputError` with the command that installs it with a compatible PyTorch."""
    try:
        importlib.import_module("monai")
    except (ImportError, AttributeError) as error:  # MONAI 1.6.2 uses a function that PyTorch 2.16 removed.
        command = shlex.join([sys.executable, "-m", "pip", "install", "monai", "torch<2.16"])
        raise InputError(f"This feature requires the extra `monai` ({error}). Install it: {command}") from error
