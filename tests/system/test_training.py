"""Models train as one graph to eager mode's weights. test_distributed.py does so on two ranks."""

import contextlib
import importlib
import shutil

import pytest
import torch
from ranks import nets
from ranks.adamw import STEPS, assert_same_training, bart, bart_loss, train, two_arms, two_arms_loss

import transpile
from transpile.cli import main


@pytest.fixture
def repairing():
    """`transpile.compile`, until the test ends."""
    made = []

    def compile(model, **options):
        made.append(transpile.compile(model, **options))
        return made[-1]

    yield compile
    for compiled in made:
        transpile.undo(compiled)


@pytest.mark.parametrize("via", ["compile", "fix", "hook"])
def test_two_arms(via, repairing, tmp_path, monkeypatch):
    name = f"nets_via_{via}"
    path = shutil.copy(nets.__file__, tmp_path / f"{name}.py")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    if via == "fix":
        main(["fix", str(path)])
    with transpile.install(name) if via == "hook" else contextlib.nullcontext():
        copied = importlib.import_module(name)
    torch.compiler.reset()
    actual = train(
        two_arms(copied), two_arms_loss, repairing if via == "compile" else torch.compile
    )
    assert_same_training(train(two_arms(nets), two_arms_loss), actual)
    assert actual.graphs == [1] * STEPS


def test_bart(repairing):
    modeling = pytest.importorskip("transformers.models.bart.modeling_bart")
    expected = train(bart(modeling), bart_loss)
    torch.compiler.reset()
    actual = train(bart(modeling), bart_loss, repairing)
    assert_same_training(expected, actual)
    assert actual.graphs == [1] * STEPS
