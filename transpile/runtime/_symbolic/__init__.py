"""Python scalars and masked rows that stay in the graph."""
