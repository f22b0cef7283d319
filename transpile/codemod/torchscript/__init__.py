"""Finds the code that TorchScript or Triton compiles from another file. It is never rewritten."""
