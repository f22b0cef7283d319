"""Models for two ranks that take different arms. A layer of `WIDTH` fills a bucket of 1 MiB."""

import torch
import torch.distributed as dist
from torch import nn

WIDTH = 512


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.up, self.down, self.last = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.register_buffer("started", torch.zeros(()))
        self.register_buffer("finished", torch.zeros(()))

    def forward(self, x):
        self.started.add_(1)
        print("start")
        h = self.first(x)
        if x.abs().max() > 50:
            raise ValueError(f"too large: {x.abs().max().item():.0f}")
        centre = x.mean(0)
        dist.all_reduce(centre)
        if x.sum() > self.threshold():
            print(f"up by {x.mean().item():.1f}")
            h = self.up(h + centre).tanh()
        else:
            h = self.down(h - centre).sin()
        self.finished.add_(1)
        print("end")
        return self.last(h)

    def threshold(self):
        """With a weight in it, the branch is a select."""
        return self.first.bias.sum()


class DecidedAhead(Branching):
    """Each rank runs a graph of its own arm."""

    def threshold(self):
        return 0


class Collective(nn.Module):
    """If both arms ran, each rank would get the sum for its own arm alone."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        centre = x.mean(0)
        if x.sum() > self.layer.bias.sum():
            dist.all_reduce(centre)
        else:
            centre = centre * 3
            dist.all_reduce(centre)
        return self.layer(x + centre)


class TwoArms(nn.Module):
    """Nobody differentiates the metric, and its derivative is NaN."""

    def __init__(self, has_metric):
        super().__init__()
        self.has_metric = has_metric
        self.first, self.up, self.down, self.last = (nn.Linear(4, 4) for _ in range(4))

    def forward(self, x):
        h = self.first(x)
        if x.mean() > 0:  # noqa: SIM108
            h = self.up(h).tanh()
        else:
            h = self.down(h).sin()
        loss = (self.last(h) - x).square().mean()
        if torch.isnan(loss):
            raise ValueError("the loss is not a number")
        return loss, (h - h.detach()).square().sum().sqrt() if self.has_metric else None
