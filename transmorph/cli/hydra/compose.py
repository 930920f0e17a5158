"""Composition of a config from the command line, and its execution by Hydra's launchers and sweepers.

`hydra.main` reads only `sys.argv`, whose unquoted paths Hydra's grammar would reject, so this uses the Compose API.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partialmethod
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.core.utils import run_job
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import HydraContext, RunMode
from hydra.utils import UNSAFE_DISABLE_EXECUTION_CHECKS, execution_whitelist, instantiate
from omegaconf import DictConfig
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from transmorph.cli.hydra.overrides import describe_unknown_option, normalize_overrides, quote_text
from transmorph.errors import InputError

CONFIG_MODULE = "transmorph.configs"


class HydraApplication:
    """A composed command line, which acts as the dispatcher of its `hydra.callbacks`.

    Args:
        script: `train` or `infer`.
        flags: The parsed arguments of `entry_points`.

    Attributes:
        config: The config with its `hydra` node, without the swept overrides.
    """

    def __init__(self, script: str, flags: argparse.Namespace) -> None:
        arguments = normalize_overrides(flags.overrides, script)
        if flags.config_dir:
            if not Path(flags.config_dir).is_dir():
                raise InputError(f"--config-dir {flags.config_dir}: there is no such directory. Check the path.")
            arguments.append(f"hydra.searchpath=[{quote_text(f'file://{Path(flags.config_dir).resolve()}')}]")
        overrides = dict(zip(arguments, OverridesParser.create().parse_overrides(arguments), strict=True))
        swept = [argument for argument in arguments if overrides[argument].is_sweep_override()]
        self.task_overrides = [argument for argument in arguments if not overrides[argument].is_hydra_override()]
        fixed = [argument for argument in arguments if argument not in swept] + ["hydra.mode=MULTIRUN"] * flags.multirun
        try:
            self.config = hydra.compose(script, fixed, return_hydra_config=True)
        except ValueError as error:
            raise InputError(f"{error}. Config groups each take a name; --help lists them.") from error
        self.config.hydra.mode = self.config.hydra.mode or RunMode.RUN
        self.is_sweep = self.config.hydra.mode == RunMode.MULTIRUN
        if swept and not self.is_sweep:
            raise InputError(f"{swept[0]} is a sweep. Add -m (--multirun), or quote the value.")
        if invalid_overrides := set(swept) - set(self.task_overrides):
            raise InputError(f"{min(invalid_overrides)}: Hydra cannot sweep over its own options. Set one value.")
        self.callbacks = [instantiate(callback) for callback in self.config.hydra.callbacks.values()]

    def run_jobs(self, task: Callable[[DictConfig], Any]) -> Any:
        """Call `task` once, or have the sweeper call it for every job.

        Args:
            task: Receives a job's config. It must be picklable.

        Returns:
            The result of `task` or of the sweeper.
        """
        loader, mode = GlobalHydra.instance().config_loader(), "multirun" if self.is_sweep else "run"
        context = HydraContext(loader, self, UNSAFE_DISABLE_EXECUTION_CHECKS)  # type: ignore[arg-type]
        arguments = {"config": self.config, "config_name": self.config.hydra.job.config_name}
        HydraConfig.instance().set_config(self.config)
        self._notify(f"on_{mode}_start", **arguments)
        if self.is_sweep:
            sweeper = Plugins.instance().instantiate_sweeper(
                hydra_context=context, task_function=task, config=self.config
            )
            result = sweeper.sweep(self.task_overrides)
        else:
            arguments["job_return"] = run_job(task, self.config, "hydra.run.dir", None, context)
            result = arguments["job_return"].return_value
        self._notify(f"on_{mode}_end", **arguments)
        return result

    def _notify(self, hook_name: str, **arguments: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, hook_name)(**arguments)

    on_job_start, on_job_end = partialmethod(_notify, "on_job_start"), partialmethod(_notify, "on_job_end")


@contextmanager
def open_application(script: str, flags: argparse.Namespace) -> Iterator[HydraApplication]:
    """Initialize Hydra and yield the application; see `HydraApplication` for the arguments."""
    # A custom config may name any callback or sampler.
    whitelist = execution_whitelist(UNSAFE_DISABLE_EXECUTION_CHECKS)
    with wrap_config_errors(script), hydra.initialize_config_module(CONFIG_MODULE), whitelist:
        yield HydraApplication(script, flags)


@contextmanager
def wrap_config_errors(script: str) -> Iterator[None]:
    """Convert the errors of Hydra and OmegaConf to a one-line `InputError`.

    Args:
        script: `train` or `infer`, whose options are suggested for an unknown key.
    """
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        origin = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
        key, cause = getattr(origin, "full_key", None), str(origin).partition("\n")[0].rstrip(".")
        if isinstance(origin, ConfigAttributeError | ConfigKeyError) and key:
            cause = describe_unknown_option(key, script)
        elif isinstance(error, MissingConfigException) and error.options:
            cause = f"There is no config {error.missing_cfg_file}. Use one of {', '.join(error.options)}"
        elif isinstance(error, OverrideParseException):
            cause = (
                f"{error.override} is not a valid override ({cause}). Write name=value, and quote special characters"
            )
        elif key == "loss.similarity":
            cause = f"{key}: choose it by similarity=NAME, or name a class by loss.similarity._target_"
        elif key:
            cause = f"{key}: {cause}"
        raise InputError(f"{cause}. --help lists every option.") from error
    except OSError as error:  # Hydra creates a sweep's directory itself.
        raise InputError(f"{error}. Check the path and its permissions.") from error
