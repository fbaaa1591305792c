"""Triton kernels. Importing any of them imports Triton.

Triton reads a kernel's annotations as its own types, so kernels annotate only their constants.
Every launch takes its grid from shapes, never from a tensor's contents, and so can be captured.
"""
