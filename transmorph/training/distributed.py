"""The rank of this process in a distributed run, from the environment variables of torchrun or Slurm."""

import os
from typing import NamedTuple

from transmorph.errors import InputError
from transmorph.training.config import TrainConfig


class ProcessRank(NamedTuple):
    """The position of a process among those of its run.

    Attributes:
        global_rank: Its index over all nodes.
        world_size: The number of processes.
        is_slurm: Whether they are several Slurm tasks.
    """

    global_rank: int = 0
    world_size: int = 1
    is_slurm: bool = False


def get_environment_rank() -> ProcessRank | None:
    """Return the rank that torchrun, `run_local_jobs` or Slurm has set, or None if this process may launch others."""
    environ = os.environ
    if "LOCAL_RANK" in environ and "WORLD_SIZE" in environ:
        return ProcessRank(int(environ.get("RANK", environ["LOCAL_RANK"])), int(environ["WORLD_SIZE"]))
    # As in Lightning, a job with one of these names is an interactive shell.
    if "SLURM_NTASKS" in environ and environ.get("SLURM_JOB_NAME") not in ("bash", "interactive"):
        task_count = int(environ["SLURM_NTASKS"])
        return ProcessRank(int(environ.get("SLURM_PROCID", 0)), task_count, is_slurm=task_count > 1)
    return None


def get_validated_rank(config: TrainConfig) -> ProcessRank | None:
    """Read the rank, and reject a launch whose processes would deadlock or train independently.

    Args:
        config: Its `devices` and `nodes` must match the launcher's.

    Returns:
        The result of `get_environment_rank`.
    """
    rank, environ = get_environment_rank(), os.environ
    if rank is None:
        if config.nodes > 1:
            raise InputError(f"nodes={config.nodes} needs srun or torchrun to start a process for each device.")
        return None
    if "LOCAL_RANK" in environ and "WORLD_SIZE" in environ:
        node_count = rank.world_size // int(environ.get("LOCAL_WORLD_SIZE", rank.world_size // config.nodes or 1))
        validate_task_count(config, rank.world_size, node_count, "torchrun", "--nproc-per-node and --nnodes")
        return rank
    node_count = int(environ.get("SLURM_NNODES", 1))
    validate_task_count(config, rank.world_size, node_count, "Slurm", "--ntasks-per-node and --nodes")
    if rank.is_slurm and "SLURM_NTASKS_PER_NODE" not in environ:
        raise InputError(f"Slurm may distribute --ntasks unevenly. Pass --ntasks-per-node={config.devices} instead.")
    if rank.is_slurm and environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in environ:
        raise InputError(f"Only one of Slurm's {rank.world_size} tasks is running. Prefix the command with srun.")
    return rank


def validate_task_count(
    config: TrainConfig, task_count: int, node_count: int, launcher_name: str, option_names: str
) -> None:
    """Require one task per device.

    Args:
        config: The run's options.
        task_count: The number of tasks that the launcher starts over all nodes.
        node_count: The number of nodes that it uses.
        launcher_name: Its name, for the error message.
        option_names: Its options for the two counts, for the error message.
    """
    if (task_count, node_count) != (config.devices * config.nodes, config.nodes):
        raise InputError(
            f"{launcher_name} starts {task_count} task(s) on {node_count} node(s), but devices={config.devices} and "
            f"nodes={config.nodes} need one task per device. Set {option_names} to those two values."
        )
