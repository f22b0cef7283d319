# Sourced from the repository root by the other scripts: creates .venv if need be, and activates it.
# PYTHON chooses the interpreter (3.10 or later) for a new environment.

if [ ! -x .venv/bin/pip ]; then
    "${PYTHON:-python3}" -m venv .venv
fi
. .venv/bin/activate

# The copy is made last, so an interrupted install is tried again.
if ! cmp -s pyproject.toml .venv/installed-pyproject.toml; then
    echo "Installing transpile and torch 2.13.0 into .venv. The first time takes a few minutes." >&2
    python -m pip install --quiet --no-compile torch==2.13.0 --editable '.[test,lint]'
    # pip would use one core, and spend half of its time on files of which few are ever imported.
    seldom='/(tests|testing/_internal|transformers/models)/'
    python -m compileall -qq -j 0 -x "$seldom" .venv/lib || true # Some are for newer Pythons.
    cp pyproject.toml .venv/installed-pyproject.toml
fi
