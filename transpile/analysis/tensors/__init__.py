"""Type inference: which values are tensors, masks, or Python numbers read from tensors."""
