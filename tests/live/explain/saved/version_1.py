"""The script that version_1.json was measured on. Neither file may ever be regenerated."""

import torch


def step(x, flag):
    if flag:
        x = x + 1
    print("größe", x.shape)
    x = x / x.max().item()
    if x.mean() > 5:
        x = x[:1]
    return x * 2


if __name__ == "__main__":
    torch.compile(step)(torch.ones(3, requires_grad=True), torch.tensor(True))
