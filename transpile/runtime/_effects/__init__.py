"""`raise`, `assert`, `print` and logging as graph nodes, and rollback when one raises."""
