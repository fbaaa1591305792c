"""Finds the visible GPUs and their memory, without torch.

The CUDA driver itself answers, so `CUDA_VISIBLE_DEVICES` means just what it will mean to torch,
UUIDs and MIG slices included. It does so in a child process, which leaves this one without a CUDA
context. The child runs this file alone, so it may import nothing but the standard library.
"""

import ctypes
import json
import logging
import subprocess
import sys
from dataclasses import asdict, dataclass
from typing import Any

logger = logging.getLogger(__name__)

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_TIMEOUT_SECONDS = 120
_CAPABILITY_ATTRIBUTES = (75, 76)
_OUT_OF_MEMORY = 2
_NO_DEVICE = 100
TYPICAL_CONTEXT_BYTES = 512 << 20
# A reading outside this range means that another process allocated or freed meanwhile.
_PLAUSIBLE_CONTEXT_BYTES = range(32 << 20, 1536 << 20)


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    total_bytes: int
    free_bytes: int
    """What is left for us, our CUDA context included."""
    context_bytes: int
    capability: tuple[int, int]


class _DriverError(Exception):
    def __init__(self, function: str, code: int) -> None:
        super().__init__(f"{function} failed with CUDA error {code}")
        self.code = code


def probe_gpus(count: int = 1) -> list[Gpu]:
    """The first `count` visible GPUs, or as many as there are."""
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        return []
    torch = sys.modules.get("torch")
    try:
        if torch is not None and torch.cuda.is_initialized():
            # Our context exists already: a child would count it as another process's.
            return _read_gpus(driver, count)
        command = [sys.executable, "-I", "-S", __file__, _DRIVER, str(count)]
        child = subprocess.run(
            command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError, _DriverError) as error:
        reason = getattr(error, "stderr", None) or error
        logger.warning("An NVIDIA driver is installed but unusable: %s", str(reason).strip())
        return []
    found = json.loads(child.stdout.splitlines()[-1])
    return [Gpu(**{**each, "capability": tuple(each["capability"])}) for each in found]


def _call(driver: ctypes.CDLL, function: str, *arguments: object) -> None:
    if code := getattr(driver, function)(*arguments):
        raise _DriverError(function, code)


def _ask(driver: ctypes.CDLL, function: str, kind: Any, *arguments: object) -> Any:
    """Calls a function that answers through its first argument."""
    answer = kind()
    _call(driver, function, ctypes.byref(answer), *arguments)
    return answer


def _read_gpus(driver: ctypes.CDLL, count: int) -> list[Gpu]:
    try:
        _call(driver, "cuInit", 0)
    except _DriverError as error:
        if error.code == _NO_DEVICE:
            return []
        raise
    visible = _ask(driver, "cuDeviceGetCount", ctypes.c_int).value
    return [_read_gpu(driver, index) for index in range(min(count, visible))]


def _read_gpu(driver: ctypes.CDLL, index: int) -> Gpu:
    device = _ask(driver, "cuDeviceGet", ctypes.c_int, index)
    name = _ask(driver, "cuDeviceGetName", ctypes.c_char * 256, 256, device).value.decode()
    total_bytes = _ask(driver, "cuDeviceTotalMem_v2", ctypes.c_size_t, device).value
    major, minor = (
        _ask(driver, "cuDeviceGetAttribute", ctypes.c_int, attribute, device).value
        for attribute in _CAPABILITY_ATTRIBUTES
    )
    try:
        context = _ask(driver, "cuDevicePrimaryCtxRetain", ctypes.c_void_p, device)
    except _DriverError as error:
        if error.code != _OUT_OF_MEMORY:
            raise
        return Gpu(index, name, total_bytes, 0, TYPICAL_CONTEXT_BYTES, (major, minor))
    _call(driver, "cuCtxPushCurrent_v2", context)
    try:
        free_bytes = _free_bytes(driver)
        context_bytes = _context_bytes(driver, device, free_bytes)
    finally:
        _ask(driver, "cuCtxPopCurrent_v2", ctypes.c_void_p)
        _call(driver, "cuDevicePrimaryCtxRelease_v2", device)
    free_bytes = min(total_bytes, free_bytes + context_bytes)
    return Gpu(index, name, total_bytes, free_bytes, context_bytes, (major, minor))


def _free_bytes(driver: ctypes.CDLL) -> int:
    total = ctypes.c_size_t()
    return int(_ask(driver, "cuMemGetInfo_v2", ctypes.c_size_t, ctypes.byref(total)).value)


def _context_bytes(driver: ctypes.CDLL, device: ctypes.c_int, free_bytes: int) -> int:
    """What a second context takes. Total less free would include other processes."""
    try:
        second = _ask(driver, "cuCtxCreate_v2", ctypes.c_void_p, 0, device)
    except _DriverError:
        return TYPICAL_CONTEXT_BYTES
    try:
        taken = free_bytes - _free_bytes(driver)
    finally:
        _call(driver, "cuCtxDestroy_v2", second)
    return taken if taken in _PLAUSIBLE_CONTEXT_BYTES else TYPICAL_CONTEXT_BYTES


if __name__ == "__main__":
    try:
        gpus = _read_gpus(ctypes.CDLL(sys.argv[1]), int(sys.argv[2]))
    except _DriverError as failure:
        sys.exit(str(failure))
    print(json.dumps([asdict(gpu) for gpu in gpus]))
