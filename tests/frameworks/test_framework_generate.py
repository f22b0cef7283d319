"""`generate` with a static cache, in each way that it can come to be compiled."""

import pytest
import torch
import transformers
from framework_support import llama

import transpile

TOKENS = 7
PROMPTS = {
    "input_ids": torch.tensor([[5, 9, 13, 4], [0, 7, 21, 8]]),
    "attention_mask": torch.tensor([[1, 1, 1, 1], [0, 1, 1, 1]]),
}


def generate(model, **options):
    lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "pad_token_id": 0}
    outputs = {"output_logits": True, "return_dict_in_generate": True}
    made = model.generate(**PROMPTS, cache_implementation="static", **lengths, **outputs, **options)
    return made.sequences, made.logits


@pytest.mark.parametrize("form", ["by generate", "in place", "forward"])
def test_each_token_takes_one_graph(form, graphs, backend):
    eager, model, options = llama().eval(), llama().eval(), {}
    if form == "by generate":
        options["compile_config"] = transformers.CompileConfig(backend=backend, mode=None)
        options["compile_config"]._compile_all_devices = True  # It would wait for a GPU.
    elif form == "in place":
        transpile.compile(model, inplace=True, backend=backend)
    else:
        model.forward = torch.compile(model.forward, backend=backend)
    for _ in range(2):
        torch.testing.assert_close(generate(model, **options), generate(eager))
        graphs.end_step()
    # `generate` leaves the prompt to eager mode.
    assert graphs.steps == [TOKENS - (form == "by generate")] * 2
    with torch.compiler.set_stance("fail_on_recompile"):
        generate(model, **options)
