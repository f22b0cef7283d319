# Sourced from the repository root by the other scripts: creates .venv if need be, and activates it.
# PYTHON chooses the interpreter (3.10 or later) for a new environment.

if [ ! -x .venv/bin/pip ]; then
    "${PYTHON:-python3}" -m venv .venv
fi
. .venv/bin/activate

# The copy is made last, so an interrupted install is tried again.
if ! cmp -s pyproject.toml .venv/installed-pyproject.toml; then
    echo "Installing transpile and torch 2.13.0 into .venv. The first time takes a few minutes." >&2
    python -m pip install --quiet torch==2.13.0 --editable '.[test,lint]'
    cp pyproject.toml .venv/installed-pyproject.toml
fi
