"""What the protocols share that are translations onto chat completions."""
