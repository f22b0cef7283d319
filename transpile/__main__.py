"""`python -m transpile`."""

import os
import sys

if __name__ == "__main__":
    # `-m` has put the working directory first, where a project's `tokenize.py` or `black.py` would
    # be imported in place of the real one. Only the commands that run a program want it there.
    is_first = os.path.isdir(sys.path[0]) and os.path.samefile(sys.path[0], os.curdir)
    if is_first and sys.argv[1:2] not in (["explain"], ["graph"], ["run"]):
        del sys.path[0]

    from transpile.cli import main

    sys.exit(main())
