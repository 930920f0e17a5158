"""Instantiation of the object that a config names in `_target_`."""

from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import UNSAFE_DISABLE_EXECUTION_CHECKS, instantiate

from transmorph.errors import InputError


def instantiate_target(config_key: str, config: dict[str, Any], **kwargs: Any) -> Any:
    """Call Hydra's `instantiate`, and convert its errors to `InputError`.

    Args:
        config_key: The dotted key of `config`, for error messages.
        config: `_target_` and its arguments.
        **kwargs: Passed to `instantiate`.

    Returns:
        The object.
    """
    if "_target_" not in config:
        raise InputError(f"{config_key} has no _target_. Name its class there, as in _target_=my_module.MyClass.")
    try:
        # Only the user's command line and config files name targets, and any of the user's classes may be one.
        return instantiate(config, **kwargs, _convert_="all", _execution_whitelist_=UNSAFE_DISABLE_EXECUTION_CHECKS)
    except InputError:
        raise
    except (InstantiationException, TypeError, ValueError) as error:  # Hydra does not wrap a constructor's errors.
        if isinstance(error.__cause__, ImportError):
            cause = f"{config['_target_']} cannot be imported ({_get_first_line(error.__cause__.__cause__ or error)})"
            raise InputError(f"{config_key}: {cause}. Check the name, and put its directory on PYTHONPATH.") from error
        cause = _get_first_line(error.__cause__ or error)
        raise InputError(f"{config_key} cannot be instantiated: {cause}. Check its options.") from error


def _get_first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0].rstrip(".:")
