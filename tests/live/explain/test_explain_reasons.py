"""A reason names the line at fault once, in plain words."""

import json
import pickle
import re

import pytest
import torch

import transpile
from transpile.runtime._private import error_texts

LAYER = torch.nn.Linear(3, 3)
X = torch.ones(2, 3)


def breaks_of(program):
    report = transpile.explain(program, X)
    return json.loads(report.to_json())["models"][0]["breaks"], repr(report)


def writes_through_a_mask(x):
    h = LAYER(x)
    h[h[:, 0] > 0] = LAYER.bias
    h = h * 2
    return h


def test_a_failure_in_the_backend_is_filed_under_its_own_line():
    found, _ = breaks_of(writes_through_a_mask)
    assert [one["source"] for one in found] == ["h[h[:, 0] > 0] = LAYER.bias"]


def nests(x):
    h = LAYER(x)
    if h.abs().sum() >= 0:  # noqa: SIM102
        if h.abs().max() >= 0:
            h = h + len(pickle.dumps(1))
    return h


def test_consequences_are_folded_under_their_cause():
    (*outer, cause), text = breaks_of(nests)
    assert cause["reason"] == "no rule repairs this. Dynamo does not trace `_pickle.dumps`"
    assert [one["caused_by"]["line"] for one in outer] == [cause["line"]] * 2
    assert text.count("why:") == 1 and re.search(r"also breaks: \S+:\d+,\s+\S+:\d+", text)


@pytest.mark.parametrize(
    "text, plain",
    [
        (
            "Sort with non-constant keys\n  Explanation: The key is <class 'tuple'>.",
            "Dynamo cannot trace it (sort with non-constant keys)",
        ),
        (
            "UserError: Could not guard on data-dependent expression Eq(u0, 0) (unhinted: ...)",
            "Python needs a number or a size that depends on the data",
        ),
        ("TypeError: cannot call <Thing object at 0x7f00> twice", "TypeError: cannot call ..."),
    ],
)
def test_torchs_text_is_not_quoted(text, plain):
    assert error_texts.clause(text) == plain
