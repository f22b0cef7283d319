"""A differential fuzzer: a generated program behaves alike as written, rewritten and compiled."""
