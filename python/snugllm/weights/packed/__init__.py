"""Weights in the kernels' layout: a packed folder, sharded state, or an entry of the cache."""
