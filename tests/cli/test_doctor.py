"""`transmorph doctor` reports the installation, and fails if a kernel does."""

import pytest
import torch

from transmorph import __version__
from transmorph.cli.commands.doctor import doctor
from transmorph.errors import TransmorphError
from transmorph.workflows import doctor as workflow


def test_doctor_on_cpu_prints_versions_and_checks_no_kernel(capsys):
    doctor("cpu")
    actual = {line[:32].strip(): line[32:] for line in capsys.readouterr().out.splitlines()}
    assert actual["transmorph"] == __version__
    assert torch.__version__.startswith(actual["torch"])
    assert actual["CUDA kernels"].startswith("not checked")


def test_doctor_reports_every_failed_kernel(monkeypatch, capsys):
    errors = {"accurate": lambda: 1e-6, "inaccurate": lambda: 0.1, "nan": lambda: torch.nan, "raising": lambda: 1 / 0}
    monkeypatch.setattr(workflow, "is_gpu", lambda device: True)
    monkeypatch.setattr(workflow, "find_triton_problem", lambda device: None)
    monkeypatch.setattr(workflow, "KERNEL_CASES", errors)
    monkeypatch.setattr(workflow, "measure_kernel_error", lambda name, device: errors[name]())
    monkeypatch.setattr(workflow, "select_kernels", lambda mode: torch.no_grad())
    monkeypatch.setattr(workflow, "_PAIR_SHAPE", (32, 36, 32))
    with pytest.raises(TransmorphError, match=r"failed: inaccurate, nan, raising\."):
        doctor("cpu")
    assert capsys.readouterr().out.splitlines()[-1].endswith("mm  ok")
