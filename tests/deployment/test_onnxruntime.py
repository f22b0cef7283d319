"""Checks, loops and sizes behave in onnxruntime as they do in the exported program."""

import pytest
import torch
from deployed_programs import CASES
from runtimes import ONNX_ERRORS, assert_close, in_onnxruntime


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_program(case):
    model, program = case.exported()
    run = in_onnxruntime(program)
    for args in case.valid:
        assert_close(run(*args), model(*args))
    for args in case.invalid:
        with pytest.raises(ONNX_ERRORS, match="Gather"):
            run(*args)


@pytest.mark.filterwarnings("ignore")
def test_a_program_that_was_saved(tmp_path):
    case = CASES[0]
    torch.export.save(case.exported()[1], tmp_path / "model.pt2")
    with pytest.raises(ONNX_ERRORS, match="Gather"):
        in_onnxruntime(torch.export.load(tmp_path / "model.pt2"))(*case.invalid[0])
