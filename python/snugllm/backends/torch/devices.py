"""What differs between CUDA and torch's CPU device: memory, copies, waiting and capture."""

import gc
import importlib.util
import logging
import math
import mmap
import os
import shutil
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from snugllm.backends.interface import BackendSettings
from snugllm.backends.torch.footprint import count_starters
from snugllm.errors import ConfigError

logger = logging.getLogger(__name__)


class Device:
    """torch's CPU device, where everything is done by the time a call returns."""

    def __init__(self, settings: BackendSettings) -> None:
        self._num_threads = settings.num_threads
        self._cores = settings.cores
        self.where = torch.device("cpu")
        self.asynchronous = self.compiles = False
        self.num_starters = 1
        self.runs_triton = os.environ.get("TRITON_INTERPRET") == "1"

    @contextmanager
    def active(self) -> Iterator[None]:
        """Surrounds all work. These settings belong to a thread, and callers' threads vary."""
        num_threads = torch.get_num_threads()
        torch.set_num_threads(self._num_threads)
        try:
            with self._confined(), torch.inference_mode():
                yield
        finally:
            torch.set_num_threads(num_threads)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.where)

    def offloaded(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Host memory that stays ready for the device to read until `release`."""
        return self.empty(shape, dtype)

    def staging(self, num_words: int) -> Tensor:
        """int32 host memory for one `upload`."""
        return torch.empty(num_words, dtype=torch.int32, device="cpu")

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.where, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        """Starts a copy to the host. Read it only after waiting on a later `mark`."""
        return tensor

    def mark(self) -> Callable[[], None]:
        """Returns the function that waits for the work queued so far."""
        return lambda: None

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        """Returns the function that repeats `run`'s device work, on the same memory."""
        return run

    def reserve(self, num_bytes: int) -> None:
        """Sets at least this much working space aside until the next `trim`."""

    def reserved_bytes(self) -> int:
        """What torch's allocator holds. A CPU's holds nothing between steps."""
        return 0

    def trim(self) -> None:
        """Gives back memory that no tensor uses."""

    def release(self) -> None:
        """Gives back the rest. Graphs and offloaded tensors must not be used afterwards."""

    @contextmanager
    def _confined(self) -> Iterator[None]:
        """Keeps this thread on our cores. torch's workers inherit that when it starts them."""
        with ExitStack() as undo:
            if self._cores and sys.platform == "linux":
                before = os.sched_getaffinity(0)
                try:
                    os.sched_setaffinity(0, self._cores)
                    undo.callback(os.sched_setaffinity, 0, before)
                except OSError as error:
                    logger.warning("Threads cannot be pinned, so the OS places them: %s", error)
                    self._cores = None
            yield


class CudaDevice(Device):
    def __init__(self, settings: BackendSettings) -> None:
        super().__init__(settings)
        self.where = torch.device("cuda", torch.device(settings.device).index or 0)
        self.asynchronous = self.compiles = self.runs_triton = True
        self.num_starters = count_starters(settings)
        self._registered: list[Tensor] = []
        self._pool: Any = None
        self._stream: Any = None
        self._block_bytes = 0
        _check_usable(self.where, settings)

    @contextmanager
    def active(self) -> Iterator[None]:
        with torch.cuda.device(self.where), torch.inference_mode():
            yield

    def offloaded(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        # torch's own pinned allocator rounds each size up to a power of two. Pages of their own
        # also keep two registrations from overlapping, which CUDA refuses.
        pages = torch.frombuffer(anonymous_pages(math.prod(shape) * dtype.itemsize), dtype=dtype)
        runtime: Any = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        if error := int(runtime.cudaHostRegister(pages.data_ptr(), pages.nbytes, 0)):
            raise ConfigError(
                f"CUDA could not pin host memory for offloaded weights (error {error}). "
                "Lower cpu_offload_gb, or free some RAM."
            )
        self._registered.append(pages)
        return pages.view(shape)

    def staging(self, num_words: int) -> Tensor:
        # The pinned allocator reuses a block only once the copies from it have finished.
        return torch.empty(num_words, dtype=torch.int32, device="cpu", pin_memory=True)

    def download(self, tensor: Tensor) -> Tensor:
        host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        return host.copy_(tensor, non_blocking=True)

    def mark(self) -> Callable[[], None]:
        event = torch.cuda.Event()  # type: ignore[no-untyped-call]
        event.record()
        return event.synchronize

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        if self._pool is None:
            self._pool = torch.cuda.graph_pool_handle()
            self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        # A first run compiles kernels, and makes this stream's cuBLAS workspace and NCCL's
        # connections. None of that may happen during capture.
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            run()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        # thread_local lets other threads, NCCL's watchdog among them, go on calling CUDA.
        capturing = torch.cuda.graph(
            graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"
        )
        with _collection_paused(), capturing:
            run()
        return graph.replay

    def reserve(self, num_bytes: int) -> None:
        """Leaves one free block in torch's allocator, which then cuts every large tensor from it.

        Otherwise each step that is larger than those before takes new blocks and keeps the old.
        """
        if num_bytes <= self._block_bytes:
            return
        self.trim()
        # cuBLAS keeps a workspace for each thread, which would pin the block if it lay within it.
        square = torch.zeros((16, 16), dtype=torch.float16, device=self.where)
        functional.linear(functional.linear(square, square), square, square.select(0, 0))
        self.empty((num_bytes,), torch.uint8)
        self._block_bytes = num_bytes

    def reserved_bytes(self) -> int:
        return torch.cuda.memory_reserved(self.where)

    def trim(self) -> None:
        torch.cuda.empty_cache()
        self._block_bytes = 0

    def release(self) -> None:
        torch.cuda.synchronize(self.where)
        runtime: Any = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        while self._registered:
            runtime.cudaHostUnregister(self._registered[-1].data_ptr())
            self._registered.pop()
        # A pool dies with its last graph, and its handle cannot be used again.
        self._pool = None
        self.trim()


def open_device(settings: BackendSettings) -> Device:
    return Device(settings) if settings.device == "cpu" else CudaDevice(settings)


def anonymous_pages(num_bytes: int) -> mmap.mmap:
    """Zeros that take memory only once they are written."""
    if sys.platform == "win32":
        return mmap.mmap(-1, num_bytes)
    return mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


@contextmanager
def _collection_paused() -> Iterator[None]:
    """Collecting an abandoned engine waits for the device, which would ruin a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _check_usable(where: torch.device, settings: BackendSettings) -> None:
    if not torch.cuda.is_available():
        cause = (
            "finds no usable GPU. Check the NVIDIA driver and CUDA_VISIBLE_DEVICES"
            if torch.version.cuda
            else "was built without CUDA. Install a CUDA build of torch"
        )
        raise ConfigError(f'torch {torch.__version__} {cause}, or use device="cpu".')
    if where.index >= torch.cuda.device_count():
        raise ConfigError(
            f"{where} does not exist: {torch.cuda.device_count()} GPU(s) are visible. "
            "Lower tensor_parallel_size, or widen CUDA_VISIBLE_DEVICES."
        )
    if importlib.util.find_spec("triton") is None:
        raise ConfigError(
            "The CUDA backend needs Triton, which comes with torch on Linux. "
            'On Windows, run under WSL, or use device="cpu".'
        )
    _check_build_tools()
    major, minor = torch.cuda.get_device_capability(where)
    if major < 8 and "bfloat16" in (settings.dtype, settings.kv_type):
        raise ConfigError(
            f"bfloat16 needs a GPU of compute capability 8.0 or more, and {where} has "
            f'{major}.{minor}. Use dtype="float16", or "float32" for Gemma 3.'
        )


def _check_build_tools() -> None:
    """Triton builds a small extension on its first run, and looks for these in the same way."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, names)):
        raise ConfigError(
            f"Triton needs a C compiler, and {' or '.join(names)} is missing. Install one, as "
            'with apt install gcc, or name it in CC; or use device="cpu".'
        )
    # Debian's own scheme names a folder that holds no headers.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    if not os.path.exists(
        header := os.path.join(sysconfig.get_path("include", scheme), "Python.h")
    ):
        raise ConfigError(
            f"Triton needs Python's headers, and {header} is missing. Install them, as with apt "
            f'install python3.{sys.version_info.minor}-dev; or use device="cpu".'
        )
