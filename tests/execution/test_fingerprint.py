"""What changes the digest of an object, and what must not."""

import linecache
import subprocess
import sys
from contextlib import ExitStack

import pytest

import transmorph as tm
from transmorph.errors import InputWarning
from transmorph.execution.fingerprint import compute_digest
from transmorph.registration.config import RegistrationConfig

CELL = """
from dataclasses import dataclass

OFFSET = 1

@dataclass
class Stage:
    gain: float = 2.0

    @staticmethod
    def scale(value):
        return 3 * value

    def __call__(self, pair, initial_transform):
        return self.scale(self.gain) + OFFSET
"""


@pytest.fixture
def define_stage(monkeypatch):
    """Execute source code as IPython does: in `__main__`, with its lines registered in `linecache`."""

    def execute_cell(source):
        filename, namespace = f"<cell-{len(linecache.cache)}>", {"__name__": "__main__"}
        monkeypatch.setitem(linecache.cache, filename, (len(source), None, source.splitlines(True), filename))
        exec(compile(source, filename, "exec"), namespace)
        return namespace["Stage"]()

    return execute_cell


def test_digest_is_unchanged_when_notebook_cell_is_rerun(define_stage):
    assert compute_digest(define_stage(CELL)) == compute_digest(define_stage(f"\n\n{CELL}"))


@pytest.mark.parametrize("edit", [("+ OFFSET", "- OFFSET"), ("= 1", "= 4"), ("2.0", "2.5"), ("3 *", "5 *")])
def test_digest_changes_when_notebook_stage_is_edited(define_stage, edit):
    assert compute_digest(define_stage(CELL)) != compute_digest(define_stage(CELL.replace(*edit)))


def test_digest_never_repeats_without_source_code():
    function = eval(compile("lambda pair: pair", "<no source>", "eval"), {"__name__": "generated"})
    with pytest.warns(InputWarning, match="source code of <lambda> is unavailable"):
        assert compute_digest(function) != compute_digest(function)


def test_digest_is_independent_of_internal_names():
    stages = RegistrationConfig(model="brain", refine=True).built_stages
    expected = compute_digest(stages)
    classes = {type(value) for value in (*stages, stages[1].model, *stages[1].model.network.modules())}
    with ExitStack() as stack:
        for cls in [cls for cls in classes if cls.__module__.startswith("transmorph.")]:
            for attribute in ("__module__", "__name__", "__qualname__"):
                stack.callback(setattr, cls, attribute, getattr(cls, attribute))
                setattr(cls, attribute, "transmorph.renamed")
        assert compute_digest(stages) == expected


def test_digest_distinguishes_losses_with_equal_options():
    assert compute_digest(tm.Dense(tm.losses.MSE())) != compute_digest(tm.Dense(tm.losses.SAD()))


def test_digest_is_equal_in_another_process():
    expression = "compute_digest([tm.Dense(tm.losses.LocalNCC()), {'a', 'b', 'c'}])"
    script = f"import transmorph as tm; from {compute_digest.__module__} import compute_digest; print({expression})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == eval(expression)
