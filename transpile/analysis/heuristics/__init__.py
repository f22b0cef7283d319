"""Guesses from names, and predictions of what the runtime will refuse. None decides legality."""
