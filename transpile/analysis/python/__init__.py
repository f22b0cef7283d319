"""Analyses of plain Python: scopes, imports, liveness, reaching definitions and aliasing."""
