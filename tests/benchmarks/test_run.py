import sys

import pytest

import benchmarks.run
from benchmarks.harness.jobs import BenchmarkJob
from benchmarks.harness.rows import ComparisonRow, Measurement, ScalingRow, Target
from benchmarks.harness.timing import run_command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")
BASELINE = Measurement(10, 4, overlap=0.8)


@pytest.mark.parametrize(
    ("measurement", "baseline", "expected_status"),
    [
        (Measurement(5, 2, overlap=0.8), BASELINE, "yes"),
        (Measurement(5.1, 2, overlap=0.9), BASELINE, "**no**: ratio 0.50"),
        (Measurement(1, 2.1, overlap=0.7), BASELINE, "**no**: 0.5 of its memory, as accurate"),
        (Measurement(1, 1, error=0.2), Measurement(10, 4, error=0.1), "**no**: as accurate"),
        (Measurement(1, 1, overlap=0.9), None, "no peer"),
        (Measurement(1, 9, overlap=0.9), None, "**no**: 8 GB"),
    ],
)
def test_comparison_row_requires_every_limit(measurement, baseline, expected_status):
    target = Target(time_ratio=0.5, peak_gb=8, memory_ratio=0.5, as_accurate=True)
    assert ComparisonRow("job", measurement, target, "peer", baseline).format_cells()[-1] == expected_status


@pytest.mark.parametrize(
    ("largest", "peer_seconds", "expected_status"),
    [
        (Measurement(20, 10), 2, "yes"),
        (Measurement(30, 10), 2, "**no**: time grows"),
        (Measurement(20, 15), 1.9, "**no**: memory grows, slower"),
    ],
)
def test_scaling_row_checks_growth_and_peer_time(largest, peer_seconds, expected_status):
    baseline = [Measurement(1), Measurement(peer_seconds)]
    cells = ScalingRow("feature", "", [Measurement(1, 1), Measurement(2, 1), largest], "peer", baseline).format_cells()
    assert cells[-1] == expected_status
    assert len(cells) == len(ScalingRow.TITLES)


def test_main_reports_failed_and_skipped_jobs_and_continues(tmp_path, monkeypatch, capsys):
    def run_failing_command(context):
        run_command(sys.executable, "-c", "raise SystemExit('no | such scan')")

    jobs = [
        BenchmarkJob("failing", run_failing_command),
        BenchmarkJob("skipped", run_failing_command, needs_shared=True),
    ]
    monkeypatch.setattr("benchmarks.harness.jobs.SHARED", tmp_path / "missing")
    monkeypatch.setattr(benchmarks.run, "JOBS", jobs + benchmarks.run.JOBS)
    (output := tmp_path / "rows.md").write_text("previous rows\n")
    assert benchmarks.run.main(["failing", "skipped", "target: help", "--smoke", "--out", str(output)]) == 1
    stdout = capsys.readouterr().out
    assert output.read_text() == f"previous rows\n{stdout}"
    rows = stdout.strip().splitlines()
    assert "**failed**: no / such scan" in rows[2]
    assert "needs ../shared" in rows[3]
    assert "`transmorph --help`" in rows[4]
    assert {row.count("|") for row in rows} == {len(ComparisonRow.TITLES) + 1}


def test_run_command_peak_memory_includes_children_but_not_parent():
    allocation = "import subprocess, sys, time; buffer = b'x' * 2**27; "
    child = f"subprocess.run([sys.executable, '-c', {allocation + 'time.sleep(1)'!r}])"
    assert run_command(sys.executable, "-c", "pass").peak_gb < 0.05  # The test process, with PyTorch, is far larger.
    assert 0.25 < run_command(sys.executable, "-c", allocation + child).peak_gb < 0.35
