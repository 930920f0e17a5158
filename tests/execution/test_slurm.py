"""Job arrays on a mock of Slurm without accounting. Only the mock's commands are on the PATH."""

import pickle

import pytest

from transmorph.errors import InputError
from transmorph.execution import slurm
from transmorph.execution.slurm import JobArray


@pytest.fixture
def job_array(tmp_path, monkeypatch):
    """Successive calls of squeue list a job, fail, and list no job."""
    log_path = tmp_path / "squeue_calls"
    scripts = {
        "srun": "",
        "sbatch": "echo Submitted batch job 7",
        "squeue": f'read n < "{log_path}"; echo "x$n" > "{log_path}"; case "$n" in "") echo 7_1;; x) exit 1;; esac',
    }
    for name, text in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    log_path.write_text("\n")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(slurm.time, "sleep", lambda seconds: None)
    return JobArray("slurm", tmp_path / "out", tmp_path / "out" / "jobs")


def test_run_jobs_detects_killed_job_when_queue_is_empty(job_array, tmp_path):
    job_array.log_directory.mkdir(parents=True)
    task_outcomes = {
        "7_1_0": ("success", "b"),
        "7_1_1": ("success", "c"),
        "7_2_1": ("success", "d"),
        "7_2_0": ("error", ""),
    }
    for task, outcome in task_outcomes.items():
        (job_array.log_directory / f"{task}_result.pkl").write_bytes(pickle.dumps(outcome))
    actual = [
        (job.job_index, job.values, job.error is None) for job in job_array.run_jobs(str, "xyz", 0, tasks_per_node=2)
    ]
    assert actual == [(1, ["b", "c"], True), (2, ["d"], False), (0, [], False)]
    assert (tmp_path / "squeue_calls").read_text() == "xxx\n"
    assert f"--job-name={job_array.name}" in (job_array.log_directory / "7_submission.sh").read_text()


def test_require_no_queued_jobs_identifies_jobs_by_output_directory(job_array, tmp_path):
    with pytest.raises(InputError, match=f"scancel --name {job_array.name}"):
        JobArray("slurm", tmp_path / "other" / ".." / "out", "logs").require_no_queued_jobs()
    assert JobArray("slurm", tmp_path / "other", "logs").name != job_array.name


def test_validate_environment_rejects_percent_sign_and_missing_commands(job_array, tmp_path):
    with pytest.raises(InputError, match="reads a %"):
        JobArray("slurm", tmp_path / "100%j", "logs").validate_environment("")
    (tmp_path / "squeue").unlink()
    with pytest.raises(InputError, match="login node, or run locally"):
        job_array.validate_environment("run locally")
