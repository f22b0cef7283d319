"""Twenty AdamW steps, on one process or on each rank.

AdamW moves a weight whose gradient is zero, and leaves alone one whose gradient is `None`. It also
magnifies rounding, so the models are in float64.
"""

from dataclasses import dataclass

import torch

STEPS = 20


@dataclass
class Training:
    weights: dict[str, torch.Tensor]
    unused: list[set[str]]
    """For each step, the parameters without a gradient."""
    graphs: list[int]
    """For each step, how many graphs ran."""


class Counting:
    """aot_eager, which keeps to eager mode's random numbers."""

    runs = 0

    def __call__(self, graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def run(*arguments):
            self.runs += 1
            return compiled(*arguments)

        return torch.compiler.disable(run)


def two_arms(nets):
    torch.manual_seed(0)
    # DDP ties all results to one autograd node, and torch.compile alone then lets the NaN in.
    return nets.TwoArms(has_metric=not torch.distributed.is_initialized()).double()


def two_arms_loss(model, step, rank):
    """Two ranks part on every third step, and otherwise leave the same arm unused."""
    sign = -1 if step % 4 == 0 else 1
    sign *= -1 if rank and step % 3 == 0 else 1
    return model(sign * torch.rand(3, 4, dtype=torch.float64))[0]


def bart(modeling):
    """LayerDrop skips the encoder's layer on some steps."""
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = modeling.BartConfig(
        **{f"{side}_{name}": sizes[name] for side in ("encoder", "decoder") for name in sizes},
        vocab_size=16,
        d_model=8,
        max_position_embeddings=8,
        dropout=0.0,
        encoder_layerdrop=0.4,
        use_cache=False,
    )
    torch.manual_seed(0)
    return modeling.BartForConditionalGeneration(config).double().train()


def bart_loss(model, step, rank):
    tokens, labels = torch.randint(3, 16, (2, 2, 5))
    return model(input_ids=tokens.clone(), labels=labels.clone()).loss


def train(model, loss_of, wrap=lambda model, backend: model, rank=0):
    backend, optimizer = Counting(), torch.optim.AdamW(model.parameters(), lr=0.02)
    wrapped, unused, graphs = wrap(model, backend=backend), [], []
    for step in range(STEPS):
        torch.manual_seed(2 * step + rank)
        optimizer.zero_grad()
        backend.runs = 0
        loss_of(wrapped, step, rank).backward()
        graphs.append(backend.runs)
        unused.append({name for name, weight in model.named_parameters() if weight.grad is None})
        optimizer.step()
    return Training(model.state_dict(), unused, graphs)


def assert_same_training(expected, actual):
    assert len(set(map(frozenset, expected.unused))) > 1, "every step takes the same arms"
    assert actual.unused == expected.unused
    torch.testing.assert_close(actual.weights, expected.weights)
