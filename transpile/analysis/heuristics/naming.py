"""What the names that people give their variables suggest."""

from __future__ import annotations

import re

SIZE_NAME = re.compile(
    r"(^|_)(num|n|len|dims?|ndim|rank|shape|sizes?|height|width|heads|channels|idx)($|_)|^[ijkn]$"
)
MASK_NAME = re.compile(
    r"(^|_)(masks?|valid|invalid|visible|active)$|^(is|has|mask|valid)_"
    r"|^(alive|cond|condition|done|finished|foreground|ignore|inside|keep|msk|outside)$",
    re.I,
)
INDEX_NAME = re.compile(
    r"(^|_)(ids?|idxs?|ind|inds|index|indexes|indices|keys?|names?|pos|positions?|order|perm|slots?"
    r"|labels?|targets?|rows?|cols?|steps?|timesteps?|layer|level|dim|axis|batch|item|slices?)($|_)"
    r"|^[^m]$"
)
COUNTER_NAME = re.compile(r"(^|_)(num|len|dim|size|layer|level|block|head|stage)")
ENUM_MEMBER = re.compile(r"(^|\.)[A-Z]\w*[a-z]\w*\.[A-Z][A-Z\d_]+(\.value)?$")
MODEL_NAME = re.compile(r"(^|[._])(model|module)$")
TOKENS_NAME = re.compile(r"(^|_)(ids|labels?|mask|targets?|tokens)$")
TIMESTEP_NAME = re.compile(r"t|timestep")


def is_mask_name(name: str) -> bool:
    return bool(MASK_NAME.search(name)) and not INDEX_NAME.search(name)
