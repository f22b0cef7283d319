"""Each model's repair as a careful engineer would write it, as edits to the library's source.

Checks stay, as `torch._assert_async`. That is the cheapest form, though it raises RuntimeError.
Each needs a message, or Inductor drops it.
"""

from __future__ import annotations

import gc
import importlib
import inspect
import types
from collections.abc import Iterator
from typing import NamedTuple


class Edit(NamedTuple):
    module: str
    first: str
    last: str
    """Each passage from `first` to the next `last` is replaced."""
    new: str


def _line(module: str, old: str, new: str) -> Edit:
    return Edit(module, old, "", new)


_DYNAMIC_ROPE = Edit(
    "modeling_rope_utils",
    "if seq_len > max_seq_len_cached:",
    'max_seq_len_cached", self.original_max_seq_len)',
    """limit = self.original_max_seq_len
        length = torch.where(seq_len < limit, limit, seq_len.clamp(min=max_seq_len_cached))
        grown, _ = ROPE_INIT_FUNCTIONS[rope_type](self.config, device, length, layer_type)
        inv_freq = torch.where(length > limit, grown, original_inv_freq.to(device))
        self.register_buffer(f"{prefix}inv_freq", inv_freq, persistent=False)
        setattr(self, f"{prefix}max_seq_len_cached", length)""",
)
_LONG_ROPE = Edit(
    "modeling_rope_utils",
    "if seq_len > original_max_position_embeddings:\n            if not",
    'original_inv_freq", original_inv_freq)',
    """limit = original_max_position_embeddings
        long, _ = ROPE_INIT_FUNCTIONS[rope_type](self.config, device, limit + 1, layer_type)
        inv_freq = torch.where(seq_len > limit, long, original_inv_freq.to(device))
        self.register_buffer(f"{prefix}inv_freq", inv_freq, persistent=False)""",
)
_OVERFLOW = Edit(
    "models.marian.modeling_marian",
    "if hidden_states.dtype == torch.float16 and",
    "max=clamp_value)",
    """if hidden_states.dtype == torch.float16:
            most = torch.finfo(torch.float16).max
            fits = (hidden_states.abs() <= most).all()  # Inductor holds it in float32
            clamped = hidden_states.clamp(1000 - most, most - 1000)
            hidden_states = torch.where(fits, hidden_states, clamped)""",
)
_LENGTHS = _line(
    "models.xlm.modeling_xlm",
    "assert lengths.max().item() <= slen",
    'torch._assert_async(lengths.max() <= slen, "A length is too large")',
)
_POSITIONS = Edit(
    "models.ctrl.modeling_ctrl",
    "self.pos_encoding = self.pos_encoding.to(",
    "[position_ids, :]",
    "pos_embeds = self.pos_encoding.to(device, inputs_embeds.dtype)[position_ids, :]",
)
_IMAGE_TOKENS = Edit(
    "models.llava.modeling_llava",
    "torch_compilable_check(\n            n_image_tokens",
    "\n        )",
    """fits = n_image_tokens * inputs_embeds.shape[-1] == image_features.numel()
        torch._assert_async(fits, "Image features and image tokens do not match")""",
)
_LAST_EOS = Edit(
    "models.bart.modeling_bart",
    "torch_compilable_check(\n            torch.unique_consecutive",
    "[:, -1, :]",
    """counts = eos_mask.sum(1)
        torch._assert_async((counts == counts[0]).all(), "The numbers of <eos> tokens differ")
        torch._assert_async(counts[0] > 0, "An example has no <eos> token")
        rows, columns = (torch.arange(n, device=counts.device) for n in eos_mask.shape)
        sentence_representation = hidden_states[rows, (eos_mask * columns).amax(1)]""",
)
# Whoever trains the model knows the masking ratio. The original takes it from the data.
_VISIBLE_PATCHES = Edit(
    "models.videomae.modeling_videomae",
    "embeddings = embeddings[~bool_masked_pos]",
    "-1, num_channels)",
    """visible, count = ~bool_masked_pos.flatten(), batch_size * self.config.visible_patches
            torch._assert_async(visible.sum() == count, "The masking ratio has changed")
            chosen = torch.nonzero_static(visible, size=count)[:, 0]
            embeddings = embeddings.flatten(0, 1)[chosen].view(batch_size, -1, num_channels)""",
)
_DENSE_EXPERTS = Edit(
    "models.switch_transformers.modeling_switch_transformers",
    "expert_mask = selected_experts.permute(2, 1, 0)",
    "current_hidden_states.to(hidden_states.dtype))",
    """for index, expert in enumerate(self.values()):
            routed = (expert(hidden_states) * routing_weights).to(hidden_states.dtype)
            chosen = selected_experts[:, :, index] != 0
            final_hidden_states = torch.where(chosen, routed, final_hidden_states)""",
)


def _layerdrop(family: str) -> Edit:
    test = "dropout_probability < self.layerdrop"
    return _line(f"models.{family}.modeling_{family}", test, f"self.layerdrop > 0 and {test}")


EDITS = {
    "Llama": _DYNAMIC_ROPE,
    "Phi-3": _LONG_ROPE,
    "Marian": _OVERFLOW,
    "XLM": _LENGTHS,
    "CTRL": _POSITIONS,
    "LLaVA": _IMAGE_TOKENS,
    "BART classifier": _LAST_EOS,
    "VideoMAE": _VISIBLE_PATCHES,
    "Switch": _DENSE_EXPERTS,
    "OPT": _layerdrop("opt"),
    "BART": _layerdrop("bart"),
}
CALLED_FIRST = {"LLaVA"}
"""These install hooks on their first call, which the engineer therefore makes in eager mode."""


def repair(model: str) -> None:
    """Gives the functions that are already loaded their edited code."""
    edit = EDITS[model]
    module = importlib.import_module(f"transformers.{edit.module}")
    source = inspect.getsource(module)
    before, after = (
        named_code(compile(text, module.__file__, "exec", dont_inherit=True))
        for text in (source, _edited(source, edit))
    )
    replacements = dict(zip(before, after, strict=True))
    for function in gc.get_objects():
        if type(function) is types.FunctionType and function.__globals__ is vars(module):
            function.__code__ = replacements.get(function.__code__, function.__code__)


def _edited(source: str, edit: Edit) -> str:
    head, *passages = source.split(edit.first)
    if not passages:
        raise LookupError(f"transformers.{edit.module} has no `{edit.first}`")
    rests = (text[text.index(edit.last) + len(edit.last) :] for text in passages)
    return edit.new.join([head, *rests])


def named_code(code: types.CodeType) -> Iterator[types.CodeType]:
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType) and inner.co_name.isidentifier():
            yield inner
            yield from named_code(inner)
