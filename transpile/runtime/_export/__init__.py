"""Passes over the graph that `torch.export` records."""
