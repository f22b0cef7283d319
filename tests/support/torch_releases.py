"""Marks the tests that an older torch fails without transpile too."""

import pytest

from transpile.runtime._private.supported import RELEASE


def fails_before(release, reason):
    return pytest.mark.xfail(release > RELEASE, reason=reason, strict=True)
