"""The parts that models are made of. Each traces one rank's share of its work."""
