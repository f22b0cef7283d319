import sys

import pytest


@pytest.fixture(autouse=True, scope="session")
def _temporary_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRANSPILE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


def pytest_collection_finish():
    if "torch._dynamo" in sys.modules:  # Tests of the codemod alone need not wait for torch.
        from shortcuts import take_shortcuts

        take_shortcuts()
