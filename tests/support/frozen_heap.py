"""Keeps a test's cost from growing with what the process has imported and compiled before it.

`transpile.compile` searches all live objects for functions, at each repair. Here the old objects
are frozen, and their functions are remembered, so the search finds the same ones much sooner.
"""

import gc
import types

_functions = []


def freeze():
    from transpile.live import swaps

    gc.collect()
    _functions.extend(one for one in gc.get_objects() if type(one) is types.FunctionType)
    gc.freeze()
    swaps.gc = types.SimpleNamespace(
        get_objects=lambda: gc.get_objects() + _functions, get_freeze_count=lambda: 0
    )


def thaw():
    """For a test of the search itself."""
    from transpile.live import swaps

    gc.unfreeze()
    _functions.clear()
    swaps.gc = gc
