"""`train.py -m`: the task that Hydra's launchers run for each job, and the summary of the sweep."""

import math
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from submitit.core.utils import FailedJobError, UncompletedJobError

from transmorph.cli.hydra.compose import HydraApplication
from transmorph.cli.hydra.train import launch_training, to_train_config, train_in_process
from transmorph.cli.terminal import handle_errors
from transmorph.errors import InputError
from transmorph.execution.run_directory import lock_directory
from transmorph.execution.slurm import JobArray
from transmorph.runtime.device import get_gpu_count
from transmorph.training.config import TrainConfig
from transmorph.training.distributed import get_environment_rank
from transmorph.training.launcher import call_reporting_errors, exit_with_process, run_in_workers
from transmorph.training.sweep import Sweep, SweepJob, compute_objective

OmegaConf.register_resolver("transmorph.gpu_count", lambda: max(1, get_gpu_count()), replace=True)
OmegaConf.register_resolver("transmorph.job_name", lambda out: JobArray("slurm", Path(out), out).name, replace=True)


def run_sweep(application: HydraApplication) -> None:
    """Run the unfinished jobs of a sweep, and print and write the ranking of all.

    Args:
        application: A command line with `-m`.
    """
    if (rank := get_environment_rank()) and rank.world_size > 1:
        raise InputError(
            f"All {rank.world_size} tasks would run the whole sweep. Start one, or use hydra/launcher=submitit_slurm."
        )
    hydra_config, sweep = application.config.hydra, Sweep(Path(application.config.out))
    backend = {"SlurmLauncher": "slurm", "LocalLauncher": "local"}.get(hydra_config.launcher._target_.split(".")[-1])
    if backend == "slurm":  # Otherwise every job would wait in the queue, and then fail.
        _validate_slurm_tasks(application.config)
    if job_array := backend and JobArray(backend, sweep.directory, hydra_config.launcher.submitit_folder):
        job_array.validate_environment(alternative="omit hydra/launcher")
        job_array.require_no_queued_jobs()
    needs_score = hydra_config.runtime.choices["hydra/sweeper"] != "basic"
    fixed_keys = {override.partition("=")[0] for override in hydra_config.overrides.task}
    with lock_directory(sweep.directory, ".lock"):
        sweep.start()
        try:
            application.run_jobs(partial(_run_job, sweep, None if backend else os.getpid(), needs_score, fixed_keys))
        except FailedJobError as error:
            raise InputError(f"The jobs cannot be submitted or started ({' '.join(str(error).split())}).") from error
        except UncompletedJobError:  # The submitit launcher stops waiting at the first killed job.
            assert job_array
            job_array.wait_for_jobs(hydra_config.launcher.name)
            sweep.is_interrupted = True
        except (ValueError, RuntimeError):  # Optuna raises these if all trials have failed, or a grid's last one.
            if not (needs_score and any(job.error for job in sweep.read_jobs())):
                raise
        if rows := sweep.write_summary():
            _print_table(rows)
            print(f"Written to {sweep.table_path} and {sweep.plot_path}")
    failed_indices = [str(job.index) for job in sweep.read_jobs() if job.error]
    if failed_indices or sweep.is_interrupted:
        sys.exit(f"Error: these jobs of the sweep failed: {', '.join(failed_indices) or 'one that never started'}.")


def _validate_slurm_tasks(config: DictConfig) -> None:
    devices, nodes = config.trainer.get("devices") or config.devices, config.trainer.get("num_nodes") or config.nodes
    if (config.hydra.launcher.tasks_per_node, config.hydra.launcher.nodes) != (devices, nodes):
        raise InputError(f"Each device needs a task. Set hydra.launcher.tasks_per_node={devices} and its {nodes=}.")


def _run_job(
    sweep: Sweep, controller_pid: int | None, needs_score: bool, fixed_keys: set[str], config: DictConfig
) -> float:
    """Run one job unless it has finished, and return its objective: NaN if it fails, so that the others continue."""
    exit_with_process(controller_pid or os.getpid())
    hydra_config, rank = HydraConfig.get(), get_environment_rank()
    overrides = [text for text in hydra_config.overrides.task if text.partition("=")[0] not in fixed_keys]
    job = SweepJob(hydra_config.job.num, overrides)
    job.error = "Error: the job was killed." + f" See {sweep.directory / '.submitit'}." * (controller_pid is None)
    save_job = sweep.save_job if not (rank and rank.global_rank) else lambda job: None
    save_job(job)
    config.out = str(sweep.directory / str(job.index))

    def train_unless_finished() -> None:
        with handle_errors():
            train_config = to_train_config(config)
            job.outcome = sweep.read_finished_outcome(train_config, needs_score)
            print(f"Job {job.index}: {' '.join(job.overrides)}{' (done already)' * bool(job.outcome)}", flush=True)
            if job.outcome:
                return
            if controller_pid is None:  # submitit's signal handlers, which requeue the job, are in this process.
                launch_training(train_config)
            elif error := run_in_workers(_train_with_prefix, train_config, sweep.directory):
                sys.exit(error)
            job.outcome = sweep.read_finished_outcome(train_config, needs_score)

    if error := call_reporting_errors(train_unless_finished):
        print(f"Job {job.index} failed. {error}", file=sys.stderr, flush=True)
    job.error = error
    save_job(job)
    return compute_objective(job.outcome) if job.outcome else math.nan


def _train_with_prefix(config: TrainConfig) -> None:
    class PrefixedConsole(Console):
        def print(self, text: Any = "", *_: Any, **__: Any) -> None:
            if text and not self.quiet:  # One write, so that the lines of two jobs do not interleave.
                sys.stderr.write(f"Job {Path(config.out).name}: {text}\n")

    train_in_process(config, Progress(console=PrefixedConsole(), disable=True))


def _print_table(rows: list[dict[str, Any]]) -> None:
    columns = list(dict.fromkeys(name for row in rows for name in row if name != "error"))
    table = Table(*columns, box=None)
    for row in rows:
        cells = row | {"rank": "failed"} if "error" in row else row
        table.add_row(*(_format_cell(column, cells.get(column)) for column in columns))
    # At the width of a narrow terminal, rich would truncate the numbers.
    Console(markup=False, highlight=False, emoji=False, width=1000).print(table)
    if not rows[0]["rank"] and "error" not in rows[0]:
        print(
            "Note: there are no validation pairs, so the jobs are not ranked. Set data.val_fraction.", file=sys.stderr
        )


def _format_cell(column: str, value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.1f}" if column == "minutes_spent" else f"{value:.4f}"
    return "" if value is None else str(value)
