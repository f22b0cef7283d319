"""The import hook: the rewriter applied to modules as they load."""
