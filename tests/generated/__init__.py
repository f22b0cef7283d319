"""A seeded property test: a generated program behaves alike as written, rewritten and compiled."""
