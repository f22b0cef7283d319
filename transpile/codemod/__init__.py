"""`transpile check` and `transpile fix`: the rewriter applied to files."""
