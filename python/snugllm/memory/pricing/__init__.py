"""What a choice of sizes costs, in bytes."""
