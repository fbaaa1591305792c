"""Reads sharded state of format version 1. New state is written as `weights/packed` has it."""
