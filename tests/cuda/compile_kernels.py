"""Compile each kernel variant that `KERNEL_CASES` launches, without a GPU, and print the kernel and the architecture.

This is a separate program, because Triton cannot compile in a process that has enabled its interpreter.
"""

import os

import torch
import triton
from triton.backends.compiler import GPUTarget

from transmorph.ops import cuda
from transmorph.ops.kernels import select_kernels
from transmorph.ops.verification import KERNEL_CASES, evaluate_kernel_case

compiled_kernels, run_kernel = set(), triton.JITFunction.run


class StubDriver:
    """Reports a GPU whose device index is its compute capability, since Triton keeps one cache per index."""

    capability = 90

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def compile_launch(kernel, *arguments, warmup, **options):
    """Replaces `JITFunction.run`: binds, specializes and compiles as a launch does, but launches nothing."""
    # Further variants of a kernel get one architecture, to save time.
    for capability in (90,) if kernel.__name__ in compiled_kernels else (80, 90):
        StubDriver.capability = capability
        compiled = run_kernel(kernel, *arguments, warmup=True, **options)
        assert compiled.asm["cubin"]
        print(kernel.__name__, f"sm_{compiled.metadata.target.arch}")
    compiled_kernels.add(kernel.__name__)


if __name__ == "__main__":
    for module_name in cuda.__all__:
        getattr(cuda, module_name)
    triton.runtime.driver.set_active(StubDriver())
    triton.JITFunction.run = compile_launch
    # The kernels are defined by now, so this only makes the dispatch accept CPU tensors.
    os.environ["TRITON_INTERPRET"] = "1"
    with select_kernels("triton"):
        for case_name in KERNEL_CASES:
            evaluate_kernel_case(case_name, (4, 5, 6), torch.device("cpu"), torch.float32)
