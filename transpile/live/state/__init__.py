"""Snapshot and rollback of the Python state that a model can reach."""
