"""The registry of custom operators."""
