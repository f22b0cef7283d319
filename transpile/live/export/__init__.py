"""Exports a model whose branches stop `torch.export`."""
