"""`transmorph compare`."""

from collections.abc import Collection, Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Annotated

import typer

from transmorph.cli.options import INTEROP_PANEL, OverwriteOption, ThreadsOption, create_directory_option, create_option
from transmorph.cli.terminal import show_stage_progress
from transmorph.errors import InputError
from transmorph.io.errors import expand_path


def compare(
    methods: Annotated[
        list[str],
        typer.Argument(
            help="A method's name, and its cohort directory or a transform path with {id}. "
            "The others are tested against the first.",
            metavar="NAME=RESULTS...",
        ),
    ],
    pairs: Annotated[Path, typer.Option(help="The case list, with labels or landmarks.")],
    out: Annotated[Path, create_directory_option("The directory for the page, the tables and the figures.")],
    label_names: Annotated[
        Path | None, typer.Option(help="A CSV with the columns id and name, or a FreeSurfer or ITK-SNAP colour table.")
    ] = None,
    then: Annotated[
        list[str] | None,
        create_option("A method's next transform, as for apply; repeatable.", INTEROP_PANEL, metavar="NAME=TRANSFORM"),
    ] = None,
    format: Annotated[
        list[str] | None,
        create_option("A method's transform format, as for apply; repeatable.", INTEROP_PANEL, metavar="NAME=FORMAT"),
    ] = None,
    times: Annotated[
        Path | None, create_option("Run times: a CSV with the columns method, id and seconds.", INTEROP_PANEL)
    ] = None,
    threads: ThreadsOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Compare methods on a case list: statistics, tables and figures for a paper."""
    chains: dict[str, list[str]] = {}
    for text in methods:
        name, source = _split_method(text)
        if name in chains:
            raise InputError(f"Two methods are named {name}. Rename one, or chain transforms with --then {name}=PATH.")
        chains[name] = [source]
    for name, source in _split_assignments("--then", then or (), chains):
        chains[name].append(source)
    formats = dict(_split_assignments("--format", format or (), chains))
    from transmorph.workflows.compare import workflow

    with show_stage_progress() as progress:
        result = workflow.compare(
            chains,
            pairs=pairs,
            out=out,
            label_names=label_names,
            times=times,
            format=formats,
            threads=threads,
            overwrite=overwrite,
            progress=progress,
        )
    print(result["table"], f"Written to {out}; start with {out / 'index.html'}", sep="\n")


def _split_method(text: str) -> tuple[str, str]:
    """Split NAME=RESULTS, both of which may contain `=`, as in `lr=0.1`. A directory alone is named after itself."""
    if "=" not in text and "{id}" in text:
        raise InputError(f"The method {text} has no name. Write NAME={text}.")
    if "=" not in text or expand_path(text).is_dir():
        return expand_path(text).absolute().name, text
    splits = _list_splits(text)
    return next((split for split in splits if _has_results_directory(split[1])), splits[0])


def _list_splits(text: str) -> list[tuple[str, str]]:
    """Return the text before and after each `=`."""
    return [(text[:index].strip(), text[index + 1 :]) for index, character in enumerate(text) if character == "="]


def _has_results_directory(source: str) -> bool:
    """Return whether the part of the path `source` that is the same for all cases is a directory."""
    return Path(*takewhile(lambda part: "{id}" not in part, expand_path(source).parts)).is_dir()


def _split_assignments(option: str, texts: Iterable[str], names: Collection[str]) -> Iterator[tuple[str, str]]:
    for text in texts:
        splits = [(name, value) for name, value in _list_splits(text) if name in names and value]
        if not splits:
            raise InputError(f"{option} {text} must be NAME=VALUE, with one of the methods {', '.join(names)}.")
        yield splits[-1]
