import pytest
import torch

import transpile
from transpile.live.compiled import _find_driver


@pytest.fixture(autouse=True)
def _repairs_are_undone(monkeypatch):
    made, compile = [], transpile.compile

    def remembered(*args, **options):
        made.append(compile(*args, **options))
        return made[-1]

    torch.compiler.reset()
    monkeypatch.setattr(transpile, "compile", remembered, raising=False)
    yield
    for compiled in made:
        if _find_driver(compiled):
            transpile.undo(compiled)
