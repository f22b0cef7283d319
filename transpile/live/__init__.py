"""Repairs imported functions in memory, at the graph breaks that Dynamo reports."""
