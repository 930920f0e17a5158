"""Replaying a function as a CUDA graph, which launches all of its kernels with one call."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from transmorph.runtime.device import ConstantCache, cache_constants

_capture_lock = threading.RLock()  # PyTorch supports one capture at a time per process.


class _ThreadState(threading.local):
    """By device: the capture stream, and the last short-lived graph, which keeps the shared memory pool alive."""

    def __init__(self) -> None:
        self.streams: dict[torch.device, torch.cuda.Stream] = {}
        self.last_graphs: dict[torch.device, torch.cuda.CUDAGraph] = {}


_thread_state = _ThreadState()


class GraphedFunction[Result]:
    """Runs a function eagerly on the first call, captures it on the second, and replays it from then on.

    The function must queue the same work on every call: it may not synchronize with the host, branch on Python state
    or copy other constants to the device. Its arguments are tensors of fixed shapes, or floats, which it receives as
    scalar tensors. The next replay overwrites its result. If a graph might not fit in memory, every call is eager.

    Args:
        function: the work to repeat.
        device: the CUDA device on which it runs.
        is_short_lived: whether the result is no longer needed once this thread runs another short-lived graph. Such
            graphs share one memory pool, which is never released, rather than allocating one each.
    """

    def __init__(self, function: Callable[..., Result], device: torch.device, is_short_lived: bool = False) -> None:
        self._function, self._device, self._is_short_lived = function, device, is_short_lived
        self._call_count = 0
        self._constants: ConstantCache = {}
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Tensor] = []
        self._result: Result

    def __call__(self, *arguments: Tensor | float) -> Result:
        self._call_count += 1
        if self._call_count == 1:
            # This call compiles the kernels and copies the constants, neither of which a capture can do.
            with self._use_capture_stream():
                return self._function(*map(self._to_tensor, arguments))
        if self._call_count == 2 and self._fits_in_memory():
            self._inputs = [torch.empty_like(self._to_tensor(argument)) for argument in arguments]
            with self._use_capture_stream():
                self._graph = self._capture()
        if self._graph is None:
            return self._function(*map(self._to_tensor, arguments))
        for buffer, argument in zip(self._inputs, arguments, strict=True):
            if isinstance(argument, Tensor):
                buffer.copy_(argument)
            else:
                buffer.fill_(argument)
        self._graph.replay()
        return self._result

    def _to_tensor(self, argument: Tensor | float) -> Tensor:
        return argument if isinstance(argument, Tensor) else torch.full((), argument, device=self._device)

    def _fits_in_memory(self) -> bool:
        """A graph's pool cannot use the blocks that the first call left in the allocator's cache."""
        return torch.cuda.memory_reserved(self._device) < torch.cuda.mem_get_info(self._device)[0]

    @contextmanager
    def _use_capture_stream(self) -> Iterator[None]:
        # Always the same stream, because the allocator reuses a block only on the stream that allocated it.
        if self._device not in _thread_state.streams:
            _thread_state.streams[self._device] = torch.cuda.Stream(self._device)
        stream, caller_stream = _thread_state.streams[self._device], torch.cuda.current_stream(self._device)
        stream.wait_stream(caller_stream)
        with _capture_lock, cache_constants(self._constants), torch.cuda.stream(stream):
            yield
        caller_stream.wait_stream(stream)

    def _capture(self) -> torch.cuda.CUDAGraph:
        """Unlike `torch.cuda.graph`, neither synchronize the device nor empty the allocator's cache."""
        last_graphs = _thread_state.last_graphs if self._is_short_lived else {}
        graph, pool = torch.cuda.CUDAGraph(), last_graphs[self._device].pool() if self._device in last_graphs else None
        with ExitStack() as cleanup:
            if gc.isenabled():  # Collecting another graph would invalidate the capture.
                gc.disable()
                cleanup.callback(gc.enable)
            with torch.inference_mode(False):  # This creates RNG state that later graphs update in any mode.
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            cleanup.callback(graph.capture_end)
            self._result = self._function(*self._inputs)
        last_graphs[self._device] = graph
        return graph


def is_capturable(module: nn.Module) -> bool:
    """Return whether a module and all its submodules are known to meet the requirements of `GraphedFunction`.

    That holds for the classes of PyTorch and of this package, unless they set `capturable = False`. Any other class
    may synchronize with the host or keep Python state, so it has to set `capturable = True`.
    """
    return all(
        getattr(child, "capturable", type(child).__module__.startswith(("transmorph.", "torch.nn.")))
        for child in module.modules()
    )
