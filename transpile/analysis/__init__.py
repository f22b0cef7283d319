"""Static analysis on `ast`: what is known about a function, and what is only guessed."""
