"""The native backend: Rust SIMD kernels, driven from numpy. It never imports torch."""

from snugllm.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
