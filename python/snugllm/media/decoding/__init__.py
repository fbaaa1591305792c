"""Reads images, video and audio as people have them. Pillow and PyAV load on first use."""
