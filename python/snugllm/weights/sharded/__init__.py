"""Sharded state: weights saved for each rank, already cut and quantized."""
