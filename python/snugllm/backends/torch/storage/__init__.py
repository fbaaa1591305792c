"""What stays on the device between steps: the weights and the KV cache."""
