# Sourced from the repository root by the other scripts: creates .venv if need be, and activates it.
# PYTHON chooses the interpreter (3.10 or later) for a new environment.

if [ ! -x .venv/bin/pip ]; then
    "${PYTHON:-python3}" -m venv .venv
fi
. .venv/bin/activate

# Few of the installed modules are ever imported, so Python compiles those, and pip none.
unset PYTHONDONTWRITEBYTECODE

# Installs transpile with these extras of pyproject.toml, unless an earlier call has.
require() {
    if ! cmp -s pyproject.toml ".venv/installed-$1.toml"; then
        echo "Installing transpile[$1] and torch 2.13.0 into .venv. This can take minutes." >&2
        python -m pip install --quiet --no-compile torch==2.13.0 --editable ".[$1]"
        cp pyproject.toml ".venv/installed-$1.toml" # Last, so an interrupted install is tried again.
    fi
}
