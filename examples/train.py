"""Trains model.py's encoder for a few steps. Try `transpile explain --html page.html` on it."""

import torch
from model import Encoder


def main():
    torch.manual_seed(0)
    model = torch.compile(Encoder())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for length in (4, 8, 12):
        x, positions = torch.randn(length, 16), torch.arange(length)
        loss = model(x, positions).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main()
