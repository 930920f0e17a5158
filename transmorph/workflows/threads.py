"""The decorator that implements the `threads` keyword of a workflow."""

import functools
from collections.abc import Callable
from typing import Any

from transmorph.runtime.threads import limit_threads


def apply_thread_limit[**P, R](workflow: Callable[P, R]) -> Callable[P, R]:
    """Limit the number of CPU threads for the duration of each call of a workflow.

    Args:
        workflow: a function whose keyword-only parameter `threads` is the limit.

    Returns:
        The wrapped function.
    """

    @functools.wraps(workflow)
    def run_workflow(*args: P.args, **kwargs: P.kwargs) -> R:
        thread_count: Any = kwargs.get("threads")
        with limit_threads(thread_count):
            return workflow(*args, **kwargs)

    return run_workflow
