import gc
import os
import shutil
import sys

import pytest
from support import frozen_heap

collect_ignore = ["deployment", "frameworks"]  # unless one is named, as by its script

gc.set_threshold(50_000, 20, 20)  # Already for the imports during collection.


@pytest.fixture(autouse=True, scope="session")
def _temporary_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRANSPILE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def _quick_linker(tmp_path_factory):
    """With gold, one of Inductor's kernels builds a fifth sooner. g++ looks here for `ld`."""
    with pytest.MonkeyPatch.context() as patch:
        if gold := shutil.which("ld.gold"):
            folder = tmp_path_factory.mktemp("linker")
            (folder / "ld").symlink_to(gold)
            patch.setenv("COMPILER_PATH", str(folder), prepend=os.pathsep)
        yield


@pytest.fixture(autouse=True, scope="module")
def _frozen_heap():
    if "torch._dynamo" in sys.modules:
        frozen_heap.freeze()


@pytest.fixture
def without_prologue():
    from support.programs import as_if_from_layers

    with as_if_from_layers():
        yield


def pytest_collection_finish():
    if "torch._dynamo" in sys.modules:  # Tests of the codemod alone need not wait for torch.
        from support.shortcuts import take_shortcuts

        take_shortcuts()
