import json
import sys

import pytest

from transmorph.cli.main import main


def test_demo_recovers_deformation_and_prints_scores(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["transmorph", "demo", "-o", str(tmp_path)])
    with pytest.raises(SystemExit, match="0"):
        main()
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["before"]["tre_mm"] > 10
    assert metrics["after"]["tre_mm"] < 1.5
    assert metrics["after"]["dice"] > 0.88
    assert len(metrics["model_sha256"]) == 64
    assert f"{metrics['before']['dice']:8.3f} {metrics['after']['dice']:8.3f}" in capsys.readouterr().out
