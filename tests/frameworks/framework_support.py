"""Counts graphs under any backend, and makes tiny models that break the graph."""

import contextlib
from unittest import mock

import torch

VOCABULARY, LENGTH = 64, 12


class Graphs:
    def __init__(self):
        self.compiled = self.runs = 0
        self.steps = []
        """How many ran in each."""

    def end_step(self):
        self.steps.append(self.runs)
        self.runs = 0


@contextlib.contextmanager
def counting_graphs():
    graphs = Graphs()

    def counting(compile_graph):
        def counted(wrapper, *args, **kwargs):
            compiled = compile_graph(wrapper, *args, **kwargs)
            if not torch._higher_order_ops.utils._in_hop_compile():
                graphs.compiled += 1

            def run(*inputs):
                graphs.runs += 1
                return compiled(*inputs)

            return run

        return counted

    with contextlib.ExitStack() as stack:
        for kind in (torch._TorchCompileInductorWrapper, torch._TorchCompileWrapper):
            stack.enter_context(mock.patch.object(kind, "__call__", counting(kind.__call__)))
        yield graphs


def llama():
    """Dynamic RoPE branches on the positions, and these tests' texts outgrow its cache."""
    import transformers

    torch.manual_seed(0)
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, max_position_embeddings=8, rope_parameters=rope, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def opt():
    """In training, layerdrop branches on a draw."""
    import transformers

    torch.manual_seed(0)
    sizes = dict(hidden_size=16, ffn_dim=32, num_hidden_layers=2, num_attention_heads=2)
    config = transformers.OPTConfig(vocab_size=VOCABULARY, dropout=0.0, **sizes)
    return transformers.OPTForCausalLM(config)


def texts(count=12):
    tokens = torch.randint(3, VOCABULARY, (count, LENGTH), generator=torch.manual_seed(1))
    return [
        {"input_ids": row, "labels": row, "attention_mask": torch.ones_like(row), "source": 0}
        for row in tokens
    ]


def assert_same_weights(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(
        dict(actual.state_dict()), dict(expected.state_dict()), rtol=tolerance, atol=tolerance
    )
