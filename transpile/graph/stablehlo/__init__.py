"""Emits a lowered program as StableHLO text, and runs that through jax."""
