"""Real architectures at a small size, with random weights, and inputs as a tokenizer gives them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from benchmarks.cases import Case
from benchmarks.workload import Inputs, Workload

VOCABULARY, WIDTH, HEADS, TOKENS = 256, 64, 4, 16
PAD, EOS, IMAGE = 1, 2, 3
CONTEXT = 64
PATCHES, VISIBLE_PATCHES = 32, 8

_TOKEN_IDS = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "bos_token_id": 0, "eos_token_id": EOS}


def _transformer(layers: int) -> dict[str, Any]:
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH}
    return sizes | {"num_hidden_layers": layers, "num_attention_heads": HEADS}


def _llama(layers: int) -> dict[str, Any]:
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    positions = {"max_position_embeddings": CONTEXT, "rope_parameters": rope}
    return _transformer(layers) | _TOKEN_IDS | positions


def _phi3(layers: int) -> dict[str, Any]:
    pairs = WIDTH // HEADS // 2
    rope = {"rope_type": "longrope", "short_factor": [1.0] * pairs, "long_factor": [4.0] * pairs}
    return _llama(layers) | {
        "original_max_position_embeddings": CONTEXT,
        "max_position_embeddings": 4 * CONTEXT,
        "rope_parameters": rope | {"rope_theta": 1e4},
    }


def _seq2seq(layers: int) -> dict[str, Any]:
    stack = {"layers": layers, "attention_heads": HEADS, "ffn_dim": 2 * WIDTH}
    stacks = {f"{side}_{key}": stack[key] for side in ("encoder", "decoder") for key in stack}
    rest = {"d_model": WIDTH, "max_position_embeddings": CONTEXT, "decoder_start_token_id": EOS}
    return _TOKEN_IDS | stacks | rest


def _opt(layers: int) -> dict[str, Any]:
    sizes = {"ffn_dim": 2 * WIDTH, "word_embed_proj_dim": WIDTH, "max_position_embeddings": CONTEXT}
    return _transformer(layers) | _TOKEN_IDS | sizes


def _xlm(layers: int) -> dict[str, Any]:
    sizes = {"emb_dim": WIDTH, "n_layers": layers, "n_heads": HEADS}
    return _TOKEN_IDS | sizes | {"pad_index": PAD, "max_position_embeddings": CONTEXT}


def _ctrl(layers: int) -> dict[str, Any]:
    return _TOKEN_IDS | {"n_embd": WIDTH, "dff": 2 * WIDTH, "n_layer": layers, "n_head": HEADS}


def _llava(layers: int) -> dict[str, Any]:
    tower = {"model_type": "clip_vision_model", "image_size": 16, "patch_size": 8}
    return {
        "vision_config": _transformer(layers) | tower,
        "text_config": _transformer(layers) | _TOKEN_IDS | {"model_type": "llama"},
        "image_token_index": IMAGE,
    }


def _videomae(layers: int) -> dict[str, Any]:
    video = {"image_size": 16, "patch_size": 4, "num_frames": 4}
    return _transformer(layers) | video | {"visible_patches": VISIBLE_PATCHES}


def _switch(layers: int) -> dict[str, Any]:
    sizes = {"d_model": WIDTH, "d_kv": WIDTH // HEADS, "d_ff": 2 * WIDTH, "num_heads": HEADS}
    experts = {"num_layers": layers, "num_sparse_encoder_layers": layers // 2, "num_experts": 4}
    return _TOKEN_IDS | sizes | experts


def _longformer(layers: int) -> dict[str, Any]:
    window = {"attention_window": TOKENS // 2, "max_position_embeddings": CONTEXT}
    return _transformer(layers) | _TOKEN_IDS | window


def _encodec(layers: int) -> dict[str, Any]:
    sizes = {"hidden_size": WIDTH, "num_filters": 8, "upsampling_ratios": [4] * layers}
    return sizes | {"codebook_size": 16, "target_bandwidths": [12.0]}


def _qwen2_vl(layers: int) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    text = {"num_key_value_heads": HEADS, "rope_parameters": rope}
    tower = {"depth": layers, "embed_dim": WIDTH, "hidden_size": WIDTH, "patch_size": 4}
    return {
        "vision_config": tower | {"num_heads": HEADS},
        "text_config": _transformer(layers) | _TOKEN_IDS | text,
        "image_token_id": IMAGE,
    }


def _text(batch: int) -> Inputs:
    """Each row ends in EOS, and every other row is padded."""
    ids = torch.randint(IMAGE + 1, VOCABULARY, (batch, TOKENS))
    ids[::2, -1], ids[1::2, -5], ids[1::2, -4:] = EOS, EOS, PAD
    return {"input_ids": ids, "attention_mask": (ids != PAD).long()}


def _positioned(batch: int) -> Inputs:
    """`generate` passes positions. Without them the branch on their maximum is a constant."""
    return _text(batch) | {"position_ids": torch.arange(TOKENS).repeat(batch, 1)}


def _measured(batch: int) -> Inputs:
    text = _text(batch)
    return text | {"lengths": text["attention_mask"].sum(1)}


def _translation(batch: int) -> Inputs:
    return _text(batch) | {"decoder_input_ids": _text(batch)["input_ids"]}


def _chat(batch: int) -> Inputs:
    text = _text(batch)
    text["input_ids"][:, 1:5] = IMAGE
    return text | {"pixel_values": torch.randn(batch, 3, 16, 16)}


def _video(batch: int) -> Inputs:
    masked = torch.rand(batch, PATCHES).argsort(1) >= VISIBLE_PATCHES
    return {"pixel_values": torch.randn(batch, 4, 3, 16, 16), "bool_masked_pos": masked}


def _audio(batch: int) -> Inputs:
    return {"input_values": torch.randn(batch, 1, 16 * TOKENS)}


def _gridded(batch: int) -> Inputs:
    chat = _chat(batch)
    return chat | {
        "pixel_values": torch.randn(16 * batch, 3 * 2 * 4 * 4),
        "image_grid_thw": torch.tensor([[1, 4, 4]] * batch),
        "mm_token_type_ids": (chat["input_ids"] == IMAGE).long(),
    }


def _beyond_context(inputs: Inputs) -> None:
    inputs["position_ids"] += 2 * CONTEXT


def _too_long(inputs: Inputs) -> None:
    inputs["lengths"][0] = TOKENS + 1


def _stray_token(token: int) -> Callable[[Inputs], object]:
    return lambda inputs: inputs["input_ids"][0, 6].fill_(token)


class Model(NamedTuple):
    architecture: str
    config: Callable[[int], dict[str, Any]]
    inputs: Callable[[int], Inputs]
    disturb: Callable[[Inputs], object] | None = None
    dtype: torch.dtype = torch.float32


MODELS = {
    "Llama": Model("LlamaForCausalLM", _llama, _positioned, _beyond_context),
    "Phi-3": Model("Phi3ForCausalLM", _phi3, _positioned, _beyond_context),
    "Marian": Model("MarianMTModel", _seq2seq, _translation, dtype=torch.float16),
    "XLM": Model("XLMWithLMHeadModel", _xlm, _measured, _too_long),
    "CTRL": Model("CTRLLMHeadModel", _ctrl, _text),
    "LLaVA": Model("LlavaForConditionalGeneration", _llava, _chat, _stray_token(IMAGE)),
    "BART classifier": Model("BartForSequenceClassification", _seq2seq, _text, _stray_token(EOS)),
    "VideoMAE": Model("VideoMAEModel", _videomae, _video),
    "Switch": Model("SwitchTransformersEncoderModel", _switch, _text),
    "Longformer": Model("LongformerForSequenceClassification", _longformer, _text),
    "EnCodec": Model("EncodecModel", _encodec, _audio),
    "Qwen2-VL": Model("Qwen2VLForConditionalGeneration", _qwen2_vl, _gridded),
    "OPT": Model("OPTForCausalLM", _opt, _text),
    "BART": Model("BartForConditionalGeneration", _seq2seq, _text),
}


def build(name: str, layers: int, training: bool, device: str) -> torch.nn.Module:
    import transformers  # only now, so that the import hook can come first

    spec = MODELS[name]
    architecture = getattr(transformers, spec.architecture)
    config = architecture.config_class(**spec.config(layers))
    # Inductor draws other random numbers than eager mode, so dropout would rule out a comparison.
    for field, rate in config.to_dict().items():
        if ("dropout" in field or "pdrop" in field) and rate:
            setattr(config, field, 0.0)
    if training:
        config.use_cache = False
    torch.manual_seed(0)
    return architecture(config).to(device, spec.dtype).train(training)


def inputs_for(name: str, batch: int, training: bool, device: str) -> Inputs:
    torch.manual_seed(1)
    inputs = MODELS[name].inputs(batch)
    if training:
        inputs["labels"] = inputs["input_ids"].masked_fill(inputs["input_ids"] == PAD, -100)
    return {key: tensor.to(device) for key, tensor in inputs.items()}


def workload(case: Case, batch: int, device: str) -> Workload:
    model = build(case.model, case.layers, case.training, device)
    inputs = inputs_for(case.model, batch, case.training, device)
    return Workload(model, inputs, MODELS[case.model].disturb)
