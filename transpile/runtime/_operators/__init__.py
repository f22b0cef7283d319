"""Operator analysis: which operators are safe to run, what they write and what they cost."""
