"""What a finding says to change by hand, and the code that is not worth a finding."""

import pytest

import transpile

HEAD = "import torch\n\n\ndef forward(x, queue):\n"


def findings(body, **options):
    return transpile.rewrite(HEAD + body, **options).findings


def test_advice_comes_from_the_reason_or_else_from_the_rule():
    guard = "    if x.min() < 0:\n        raise ValueError({})"
    (fixed,) = findings(guard.format(""))
    (general,) = findings(guard.format("") + " from queue", ignore=["ahead"])
    (special,) = findings(guard.format("queue.pop()"), ignore=["ahead"])
    assert fixed.advice == ""
    assert "before it reaches compiled code" in general.advice
    assert "from values alone" in special.advice
    assert type(special.message) is str


@pytest.mark.parametrize(
    "body",
    [
        "    if not torch.compiler.is_compiling() and x.min() < 0:\n        print(x.nonzero())",
        "    if torch.compiler.is_compiling() or x.any():\n        x = x + 1\n    else: print(x)",
        "    return x if torch.compiler.is_dynamo_compiling() else x.nonzero()",
        "    return x.nonzero()  # transpile: ignore[data-size]",
        "    raise ValueError(x.nonzero())",
    ],
)
def test_no_finding(body):
    assert findings(body) == ()


def test_a_break_in_a_driver_is_skipped_and_not_explained():
    (finding,) = findings("    torch.save(x.nonzero(), queue)")
    assert finding.is_skipped and finding.message.endswith("it calls `torch.save`")


def test_a_test_that_compiling_does_not_settle_is_a_site():
    body = "    if torch.compiler.is_compiling() and x.min() < 0:\n        print(x)"
    assert {finding.rule for finding in findings(body)} == {"log", "branch"}


def test_the_text_of_a_repaired_guard_is_not_explained():
    body = "    if x.min() < 0:\n        raise ValueError(x.nonzero())"
    assert [finding.rule for finding in findings(body)] == ["guard"]


def test_from_none_still_hides_the_context():
    body = "    if x.min() < 0:\n        raise ValueError('negative') from None"
    code, module = transpile.rewrite(HEAD + body).code, {}
    assert "_rt.guard(" in code
    exec(code, module)
    with pytest.raises(ValueError, match="negative") as raised:
        module["forward"](module["torch"].tensor(-1), None)
    assert (raised.value.__suppress_context__, raised.value.__cause__) == (True, None)
