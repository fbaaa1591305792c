"""Runs programs with torch: on CUDA with Triton kernels and graphs, or on torch's CPU device.

`footprint`, `layout` and `probe` serve the planner, so neither they nor this file import torch.
"""
