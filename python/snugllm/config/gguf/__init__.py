"""GGUF files as a model's name and its config. Their weights are read by `weights/gguf`."""
