"""An exported program as a read-only list of instructions on numbered slots."""
