"""Findings as text, JSON, SARIF or GitHub annotations, and changes as diffs."""
