"""From what a user writes to what a model reads: tokens, chat templates and media."""
