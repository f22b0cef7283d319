"""Graphs per call of small transformers models, without and with the import hook.

Needs `pip install transformers==5.17.0` or `==4.52.4`; each has its own list of models. The weights
are random, so nothing is downloaded.
"""

import concurrent.futures
import importlib.metadata
import logging
import multiprocessing
import warnings

import torch

import transpile

SIZES = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SEQ2SEQ = SIZES | {"decoder_layers": 1, "decoder_attention_heads": 2, "pad_token_id": 0}
ROPE = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
LONGROPE = {"original_max_position_embeddings": 8, "rope_scaling": ROPE, "pad_token_id": 0}
OLDER_MODELS = {
    "T5": ("t5", SIZES, torch.float32),
    "BART": ("bart", SEQ2SEQ, torch.float32),
    "BART, float16": ("bart", SEQ2SEQ, torch.float16),
    "Blenderbot": ("blenderbot", SEQ2SEQ, torch.float32),
    "Pegasus": ("pegasus", SEQ2SEQ, torch.float32),
    "BioGPT": ("biogpt", SIZES, torch.float32),
    "Phi-3, longrope": ("phi3", SIZES | LONGROPE, torch.float32),
    "Longformer": ("longformer", SIZES | {"attention_window": 8}, torch.float32),
}
SCALED = {"max_position_embeddings": 8, "pad_token_id": 0}
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
NEWER_MODELS = {
    "Llama, dynamic RoPE": ("llama", SIZES | SCALED | DYNAMIC, torch.float32),
    "Phi-3, longrope": ("phi3", SIZES | LONGROPE, torch.float32),
    "OPT, training": ("opt", SIZES | {"word_embed_proj_dim": 16}, torch.float32),
    "BART, training": ("bart", SEQ2SEQ, torch.float32),
    "BART, float16": ("bart", SEQ2SEQ, torch.float16),
    "XLM": ("xlm", SIZES, torch.float32),
    "CTRL": ("ctrl", SIZES, torch.float32),
}
IS_OLDER = importlib.metadata.version("transformers").startswith("4.")
MODELS = OLDER_MODELS if IS_OLDER else NEWER_MODELS


def measure(hooked):
    """For each model, the graphs that one call runs, and its output."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if hooked:
        transpile.install("transformers")
    from transformers import AutoConfig, AutoModel

    results, launches = {}, []

    def backend(graph, _):
        return torch.compiler.disable(lambda *args: (launches.append(1), graph(*args))[1])

    for name, (family, options, dtype) in MODELS.items():
        torch.manual_seed(0)
        torch.compiler.reset()
        launches.clear()
        model = AutoModel.from_config(AutoConfig.for_model(family, **options)).to(dtype)
        model.train(name.endswith("training"))
        inputs = {"input_ids": torch.randint(4, 64, (1, 12))}
        if model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = inputs["input_ids"][:, :5]
        with torch.set_grad_enabled(model.training):
            output = torch.compile(model, backend=backend)(**inputs).last_hidden_state
        results[name] = len(launches), output.tolist()
    return results


def main():
    context = multiprocessing.get_context("spawn")
    with (
        concurrent.futures.ProcessPoolExecutor(1, context) as first,
        concurrent.futures.ProcessPoolExecutor(1, context) as second,
    ):
        runs = first.submit(measure, False), second.submit(measure, True)
        before, after = (run.result() for run in runs)
    for name in MODELS:
        outputs = "identical" if before[name][1] == after[name][1] else "DIFFERENT"
        print(f"{name:20}{before[name][0]:3} -> {after[name][0]} graphs, outputs {outputs}")


if __name__ == "__main__":
    main()
