"""Models whose sizes depend on data, for the tests of export and of deployment."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class Calling(nn.Module):
    """A function of any arguments, as a model."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def built(program):
    torch.manual_seed(0)
    return program() if isinstance(program, type) else Calling(program)


class Experts(nn.Module):
    def __init__(self, expert=lambda: nn.Linear(4, 4)):
        super().__init__()
        self.router = nn.Linear(4, 4)
        self.experts = nn.ModuleList(expert() for _ in range(4))

    def forward(self, x):
        weights, choice = self.router(x).softmax(-1).topk(2)
        mask, out = F.one_hot(choice, 4).permute(2, 1, 0), torch.zeros_like(x)
        for number in (mask.sum((1, 2)) > 0).nonzero():
            rank, rows = torch.where(mask[number[0]])
            out.index_add_(0, rows, self.experts[number[0]](x[rows]) * weights[rows, rank, None])
        return out


class Packed(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        output, last = self.layer(packed)
        padded, lengths = pad_packed_sequence(output, batch_first=True, padding_value=0.5)
        return padded, lengths, *(last if isinstance(last, tuple) else [last])


def aligns(x, labels, frames, is_flat=True):
    """A label of 0 is padding."""
    targets = labels[labels > 0] if is_flat else labels
    return F.ctc_loss(x.log_softmax(-1), targets, frames, (labels > 0).sum(1), zero_infinity=True)
