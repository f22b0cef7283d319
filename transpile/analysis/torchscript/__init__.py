"""What TorchScript or Triton compiles within one file."""
