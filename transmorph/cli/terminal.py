"""The terminal output that commands share: errors, warnings, progress and scores."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, TextIO

from transmorph.errors import InputWarning, TransmorphError

_SCORE_TITLES = {
    "dice": "Dice",
    "tre_mm": "landmark error, {unit}",
    "local_ncc": "local correlation",
    "mutual_information": "mutual information",
    "folded_grid_pct": "folded voxels, %",
}


class _DeferredErrorStream:
    """Standard output that records a write error and discards later text, so that the computation continues."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._call_method(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._call_method(self._stream.flush)

    def _call_method(self, method: Callable[..., object], *arguments: str) -> None:
        try:
            method(*arguments)
        except OSError as error:
            self.error = error
            with Path(os.devnull).open("w") as null:  # The interpreter flushes the buffered text again at exit.
                os.dup2(null.fileno(), self._stream.fileno())


@contextmanager
def _defer_output_errors() -> Iterator[None]:
    """Report a full disk or a closed pipe under standard output once the command has finished."""
    stream: Any = _DeferredErrorStream(sys.stdout)
    try:
        with redirect_stdout(stream):
            yield
    except SystemExit as system_exit:
        if system_exit.code:
            raise
        raise SystemExit(_describe_output_error(stream)) from None
    if message := _describe_output_error(stream):
        sys.exit(message)


def _describe_output_error(stream: _DeferredErrorStream) -> str | int:
    """Flush `stream`, and return the exit message for its write error, or the exit status 0."""
    stream.flush()
    if stream.error is None:
        return 0
    return f"Error: standard output cannot be written ({stream.error.strerror}). The output files are complete."


@contextmanager
def handle_errors() -> Iterator[None]:
    """Print each `InputWarning` as one line, and exit with one line and status 1 on an expected error."""
    default_format = warnings.formatwarning

    def format_warning(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> str:
        if issubclass(category, InputWarning):
            return f"Note: {sanitize_text(str(message))}\n"
        return default_format(message, category, *args, **kwargs)

    warnings.formatwarning = format_warning
    try:
        with _defer_output_errors():
            yield
    except TransmorphError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except (MemoryError, RuntimeError) as error:
        from transmorph.runtime.memory import is_out_of_memory

        if not is_out_of_memory(error):
            raise
        sys.exit(
            "Error: out of memory. Crop the images or use a machine with more; on a GPU, try the device cpu. "
            "For register, --quality fast needs less; for apply, a larger --spacing; for training, data.patch=96."
        )
    finally:
        warnings.formatwarning = default_format


def create_progress_bars() -> Any:
    """Return a transient `rich.progress.Progress` on standard error, disabled unless that is a terminal."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    return Progress(
        console=console, transient=True, disable=not console.is_terminal, redirect_stdout=sys.stdout.isatty()
    )


@contextmanager
def show_stage_progress() -> Iterator[Callable[[str, float], None]]:
    """Show one progress bar, and yield the callback `(stage_name, fraction)` that updates it."""
    with create_progress_bars() as bars:
        task = bars.add_task("reading", total=1.0)
        yield lambda stage_name, fraction: bars.update(task, description=stage_name, completed=fraction)


def print_scores(case_id: str | None, metrics: dict[str, Any]) -> None:
    """Print the scores of a registration.

    Args:
        case_id: the ID of a cohort's case, which gets one line; None for a single pair, which gets a table.
        metrics: the content of its `metrics.json`.
    """
    if case_id is not None:
        return _print_case(case_id, metrics)
    stages = ", ".join(
        stage["name"] + ("" if stage["kept"] == stage["name"] else f" (kept {stage['kept']})")
        for stage in metrics["stages"]
    )
    print(f"{stages} in {metrics['seconds']:.1f} s\n{'':28}  before    after")
    for key, title in _get_score_titles(metrics).items():
        if metrics["after"].get(key) is not None:
            print(f"  {title:26}{metrics['before'][key]:8.3f} {metrics['after'][key]:8.3f}")
    if "uncertainty" in metrics:
        title = f"median uncertainty, {_get_length_unit(metrics)}"
        print(f"  {title:35}{metrics['uncertainty']['median_mm']:8.3f}")
    print(f"Verdict: {metrics['verdict']}", *metrics["reasons"], sep="\n  - ", flush=True)


def _get_length_unit(metrics: dict[str, Any]) -> str:
    return metrics.get("length_unit", "mm")  # Stored results can lack the key.


def _get_score_titles(metrics: dict[str, Any]) -> dict[str, str]:
    return {key: title.format(unit=_get_length_unit(metrics)) for key, title in _SCORE_TITLES.items()}


def _print_case(case_id: str, metrics: dict[str, Any]) -> None:
    if metrics["verdict"] == "error":
        print(sanitize_text(f"{case_id}: could not run. {metrics['reasons'][0]}"), file=sys.stderr, flush=True)
    elif not metrics["skipped"]:
        key = next(key for key in _SCORE_TITLES if metrics["after"].get(key) is not None)
        score = f"{_get_score_titles(metrics)[key]} {metrics['before'][key]:.3f} to {metrics['after'][key]:.3f}"
        verdict = "ok, with notes" if metrics["verdict"] == "ok" and metrics["reasons"] else metrics["verdict"]
        print(f"{sanitize_text(case_id)}: {verdict}; {score}; {metrics['seconds']:.1f} s", flush=True)


def sanitize_text(text: str) -> str:
    """Replace the non-printable characters of `text`, so that an ID or a file name cannot inject escape sequences."""
    return "".join(character if character.isprintable() else "?" for character in text)


def print_verdicts(rows: list[dict[str, Any]], plural_noun: str) -> None:
    """Print each row's reasons, and how many rows were used. Failed rows already raised a warning.

    Args:
        rows: each has `id`, `verdict`, `reasons` and `used`.
        plural_noun: what the rows are, such as "subjects".
    """
    for row in rows:
        if row["reasons"] and row["verdict"] != "failed":
            title = "Check" if row["verdict"] == "check" else "Note on"
            print(f"{title} {sanitize_text(row['id'])}", *row["reasons"], sep="\n  - ")
    print(f"Used {sum(row['used'] for row in rows)} of {len(rows)} {plural_noun}")
