"""The GPU probe, against a stand-in for the CUDA driver."""

import subprocess
import sys

import pytest

from snugllm.backends.torch import probe

GIB = 1 << 30

# Two 24 GiB GPUs. Another process holds 10 GiB of the first, and the second is full. A context
# takes 300 MiB, and memory can be read only inside one.
DRIVER = r"""
#include <stdlib.h>
#include <string.h>
static int contexts, current;
int cuInit(unsigned flags) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    return getenv("BROKEN") ? 803 : visible && !*visible ? 100 : 0;
}
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strncpy(name, "Fake", size); return 0; }
int cuDeviceTotalMem_v2(size_t *total, int device) { *total = 24ull << 30; return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) {
    *value = which == 75 ? 8 : which == 76 ? 9 : 0;
    return 0;
}
int cuDevicePrimaryCtxRetain(void **context, int device) {
    if (device) return 2;
    *context = &contexts; contexts++; return 0;
}
int cuDevicePrimaryCtxRelease_v2(int device) { contexts--; return 0; }
int cuCtxPushCurrent_v2(void *context) { current++; return context != &contexts; }
int cuCtxPopCurrent_v2(void **context) { return current-- != 1; }
int cuCtxCreate_v2(void **context, unsigned flags, int device) {
    *context = &current; contexts++; current++; return 0;
}
int cuCtxDestroy_v2(void *context) { contexts--; current--; return context != &current; }
int cuMemGetInfo_v2(size_t *free, size_t *total) {
    *total = 24ull << 30;
    *free = (14ull << 30) - contexts * (300ull << 20);
    return current ? 0 : 201;
}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "libcuda.so"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return str(path)


@pytest.fixture
def driver(library, monkeypatch):
    monkeypatch.setattr(probe, "_DRIVER", library)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_our_context_is_measured_apart_from_other_processes(driver):
    first = probe.Gpu(0, "Fake", 24 * GIB, 14 * GIB, 300 << 20, (8, 9))
    assert probe.probe_gpus() == [first]
    assert [gpu.free_bytes for gpu in probe.probe_gpus(8)] == [14 * GIB, 0]


def test_hidden_gpus_are_no_gpus(driver, monkeypatch, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert probe.probe_gpus() == []
    assert not caplog.records


def test_a_broken_driver_is_reported(driver, monkeypatch, caplog):
    monkeypatch.setenv("BROKEN", "1")
    assert probe.probe_gpus() == []
    assert "cuInit failed with CUDA error 803" in caplog.text


def test_no_driver_is_no_gpus(monkeypatch):
    monkeypatch.setattr(probe, "_DRIVER", "libno-such-driver.so")
    assert probe.probe_gpus() == []


def test_planning_for_cuda_imports_neither_torch_nor_triton(tiny):
    script = (
        "import sys, snugllm\n"
        "snugllm.plan(sys.argv[1], device='cuda', memory_budget='8GiB')\n"
        "assert not {'torch', 'triton'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tiny()], check=True)
