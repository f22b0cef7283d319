"""Keeps a test's cost from growing with what the process has imported and compiled before it.

`transpile.compile` searches all live objects for the functions of the files that it repairs. Here
the old objects are frozen, and their functions are listed by file, so the search finds the same
ones much sooner.
"""

import collections
import gc
import types

_functions = collections.defaultdict(list)


def freeze():
    from transpile.live import swaps

    def objects():
        files = {unit.source.file for unit in swaps._units.values()}
        return gc.get_objects() + [function for file in files for function in _functions[file]]

    gc.collect()
    for one in gc.get_objects():
        if type(one) is types.FunctionType:
            _functions[one.__code__.co_filename].append(one)
    gc.freeze()
    swaps.gc = types.SimpleNamespace(get_objects=objects, get_freeze_count=lambda: 0)


def thaw():
    """For a test of the search itself."""
    from transpile.live import swaps

    gc.unfreeze()
    _functions.clear()
    swaps.gc = gc
