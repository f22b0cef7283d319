"""A small model with four graph breaks: a check, a branch, a swapped buffer and a log line."""

import logging

import torch
from torch import nn

logger = logging.getLogger("example")


class Encoder(nn.Module):
    def __init__(self, width=16, trained_length=8):
        super().__init__()
        self.trained_length = trained_length
        self.short_freq = 100 ** -torch.linspace(0, 1, width)
        self.long_freq = self.short_freq / 4
        self.register_buffer("freq", self.short_freq, persistent=False)
        self.project = nn.Linear(width, width)

    def forward(self, x, positions):
        if (positions < 0).any():
            raise ValueError(f"negative position: {positions.min().item()}")
        if positions.max() >= self.trained_length:
            self.register_buffer("freq", self.long_freq, persistent=False)
        else:
            self.register_buffer("freq", self.short_freq, persistent=False)
        h = self.project(x * (positions[:, None] * self.freq).cos())
        peak = h.abs().max()
        logger.debug("peak activation %.2f", peak)
        if peak > 5:
            h = h / peak
        return h.relu()
