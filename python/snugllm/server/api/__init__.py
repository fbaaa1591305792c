"""A folder for each protocol. Each translates its requests for the one service."""
