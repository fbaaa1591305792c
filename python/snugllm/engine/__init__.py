"""The step loop, and the threads and streams that drive it."""
