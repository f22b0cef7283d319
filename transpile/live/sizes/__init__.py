"""Keeps sizes that depend on activations in the graph, while torch's capture flags are on."""
