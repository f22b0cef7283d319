"""The backends that `torch.compile` finds through entry points."""
