"""The same programs, compiled ahead of time."""

import pytest
from deployed_programs import CASES
from runtimes import assert_close, in_aot_inductor


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_program(case, tmp_path):
    model, program = case.exported()
    run = in_aot_inductor(program, tmp_path)
    for args in case.invalid:
        with pytest.raises(RuntimeError):
            run(*args)
    for args in case.valid:
        assert_close(run(*args), model(*args))
