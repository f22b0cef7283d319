"""The benchmark of the pass pipeline and its backends."""
