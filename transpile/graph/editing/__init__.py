"""Analyses of an FX graph, and checked edits for passes."""
