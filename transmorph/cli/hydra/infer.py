"""The jobs of `infer.py`. Each config holds the options of one `transmorph register` call."""

import sys
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.utils import instantiate
from omegaconf import OmegaConf

from transmorph.cli.commands.register import run_registration
from transmorph.cli.hydra.compose import HydraApplication, wrap_config_errors
from transmorph.cli.startup import preload_libraries
from transmorph.cli.terminal import handle_errors
from transmorph.errors import InputError


@dataclass
class _TypedOptions:
    """Options that OmegaConf must convert. Untyped, `overwrite=no` would be a string, which is truthy."""

    overwrite: bool
    refine: bool
    smoothness: float
    threads: int | None
    quality: str
    subject: str
    uncertainty: bool
    strict: bool
    workers: int | None


def run_application(application: HydraApplication) -> None:
    """Run the registration or the sweep of `application`."""
    if not application.is_sweep:
        return application.run_jobs(lambda config: _run_job(config=config))
    if application.config.hydra.runtime.choices["hydra/sweeper"] != "basic":
        raise InputError("infer returns no score to optimize. Omit hydra/sweeper.")
    results = [job.return_value for batch in application.run_jobs(_run_sweep_job) for job in batch]
    if failed_indices := [str(index) for index, has_succeeded in enumerate(results) if not has_succeeded]:
        sys.exit(f"Error: these jobs of the sweep failed: {', '.join(failed_indices)}.")


def _run_sweep_job(config: Any) -> bool:
    from transmorph.training.launcher import call_reporting_errors

    job_index, overrides = HydraConfig.get().job.num, HydraConfig.get().overrides.task
    print(f"Job {job_index}: {' '.join(overrides)}", flush=True)
    config.out = str(Path(config.out) / str(job_index))
    if error := call_reporting_errors(lambda: _run_job(config=config)):
        print(error, file=sys.stderr)
    return not error


@preload_libraries
@handle_errors()
@wrap_config_errors("infer")
def _run_job(config: Any) -> None:
    typed_options = OmegaConf.merge(
        OmegaConf.structured(_TypedOptions), {field.name: config[field.name] for field in fields(_TypedOptions)}
    )
    config_without_network = OmegaConf.masked_copy(config, [name for name in config if name != "network"])
    options = instantiate(config_without_network, _convert_="all")  # A stage or a metric may be any class.
    options["optimizer"] = options.pop("stage_optimizer", options["optimizer"])  # See `normalize_overrides`.
    options |= vars(OmegaConf.to_object(typed_options))
    if "network" in config:  # A custom network, since a model file holds no code.
        from transmorph.networks.checkpoint.model import load_model, read_model_ndim
        from transmorph.training.network_factory import instantiate_custom_network

        if not (OmegaConf.is_dict(config.network) and "_target_" in config.network):
            raise InputError("A model file sets its network's options. Set network only for a custom _target_.")
        network_config: Any = OmegaConf.to_container(config.network, resolve=True)
        network = instantiate_custom_network(network_config, read_model_ndim(options["model"]))
        options["model"] = load_model(options["model"], network)
    run_registration(options)
