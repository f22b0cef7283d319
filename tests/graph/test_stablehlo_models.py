"""Real architectures, on inputs other than those that they were exported with."""

import pytest
import torch
import transformers
from stablehlo_support import needs_jax

import transpile
from transpile.graph import to_stablehlo

SIZES = {
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "intermediate_size": 128,
    "vocab_size": 100,
}


def tokens(padding):
    mask = torch.ones(2, 32, dtype=torch.int64)
    mask[1, 32 - padding :] = 0
    return {"input_ids": torch.randint(100, (2, 32)), "attention_mask": mask}


def pixels(_):
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


MODELS = {
    "Bert": (SIZES, tokens),
    "Llama": ({**SIZES, "num_key_value_heads": 2, "use_cache": False}, tokens),
    "GPT2": (
        {"n_layer": 1, "n_embd": 64, "n_head": 4, "vocab_size": 100, "use_cache": False},
        tokens,
    ),
    "ResNet": ({"embedding_size": 16, "hidden_sizes": [64] * 4, "depths": [1] * 4}, pixels),
}


@needs_jax
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_within_1e_5_of_eager(name):
    torch.manual_seed(0)
    settings, inputs = MODELS[name]
    config = getattr(transformers, f"{name}Config")(**settings)
    model = getattr(transformers, f"{name}Model")(config).eval()
    module = to_stablehlo(transpile.export(model, (), inputs(3)))
    for given in (inputs(0), inputs(9)):
        got, wanted = module(**given), model(**given)
        assert type(got) is type(wanted)
        torch.testing.assert_close(dict(got), dict(wanted), atol=1e-5, rtol=0)
