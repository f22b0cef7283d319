"""Gives a repaired graph the gradients and the autograd edges of eager mode."""
