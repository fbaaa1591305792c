"""What happens on the engine's thread, between a request and its deltas."""
