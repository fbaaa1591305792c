"""The form that a model takes once traced: programs of ops, and the weights that they read."""
