import runpy
from pathlib import Path

from stablehlo_support import needs_jax


@needs_jax
def test_the_example_goes_from_source_to_stablehlo(capsys):
    example = Path(__file__).parents[2] / "examples" / "to_stablehlo.py"
    runpy.run_path(str(example), run_name="__main__")
    printed = capsys.readouterr().out
    assert "_rt.where(" in printed and "Matrix products: 2 before, 1 after." in printed
    assert printed.count("stablehlo.dot_general") == 1 and printed.count("within 1e-5") == 2
    assert "The check still raises" in printed and "the input holds NaN" in printed.splitlines()[-1]
