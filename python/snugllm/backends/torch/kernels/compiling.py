"""Compiles kernels on several threads, before their first launch."""

import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import triton

from snugllm.backends.torch.devices import Device
from snugllm.backends.torch.kernels import launching
from snugllm.heap import trim_heap


def compile_launches(work: Callable[[], None], device: Device) -> None:
    """No kernel runs meanwhile, so `work` must not use what one writes as an index."""
    pool = ThreadPoolExecutor(device.num_starters, "snugllm-compile")
    asked: set[triton.FutureKernel] = set()

    def note(kernel: object) -> None:
        if isinstance(kernel, triton.FutureKernel):
            asked.add(kernel)
            # Until its result is taken, Triton hashes its source at each launch.
            if kernel.future.done():
                kernel.result()

    def withhold() -> None:
        launching.withheld.set(note)
        with triton.AsyncCompileMode(pool):
            work()

    def load(kernel: triton.FutureKernel) -> None:
        """Asking for its launcher loads a kernel, and may run the C compiler."""
        with device.active():
            kernel.result()[1, 1, 1]

    try:
        # After an error, Triton 3.6 would stay in its mode.
        contextvars.copy_context().run(withhold)
        list(pool.map(load, asked))
    finally:
        pool.shutdown(cancel_futures=True)
    trim_heap()
