"""The kinds of place that weights come from."""
