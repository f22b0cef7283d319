"""Deciding ahead: answers the reads of a trace from its prologue, and guards the graph on them."""
