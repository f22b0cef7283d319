"""Measures the breaks of a model before and after repair, and reports them."""
