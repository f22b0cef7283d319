"""Runs a graph before and after each pass, and compares."""
