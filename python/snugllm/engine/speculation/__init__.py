"""Guesses at the next tokens, so that one read of the weights can confirm several."""
