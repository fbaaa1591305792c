"""A torch function for each op, and the executor that calls them."""
