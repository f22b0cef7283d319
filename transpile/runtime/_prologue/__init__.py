"""The prologue: eager code that works out, ahead of a graph, what the graph reads from tensors."""
