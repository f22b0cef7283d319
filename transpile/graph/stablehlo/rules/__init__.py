"""Importing this fills the table of rules."""

from transpile.graph.stablehlo.rules import (  # noqa: F401
    arithmetic,
    assertions,
    complex_fft,
    creation,
    functions,
    gathers,
    linear,
    logic,
    numbers,
    ordering,
    pooling,
    reductions,
    scatters,
    shapes,
    strided,
)
