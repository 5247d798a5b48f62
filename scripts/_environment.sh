# Sourced by the other scripts. `environment EXTRAS` makes .venv and installs the project into it
# with those extras, unless that was done since pyproject.toml last changed.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=$root/.venv/bin/python

environment() {
    local stamp=$root/.venv/installed-${1:-core}
    [[ $stamp -nt $root/pyproject.toml ]] && return
    if [[ ! -x $python ]]; then
        "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
            echo "ndflow needs Python 3.11 or later; name one in PYTHON" >&2
            exit 1
        }
        "${PYTHON:-python3}" -m venv "$root/.venv"
    fi
    echo "Installing ndflow${1:+[$1]} into .venv ..." >&2
    "$python" -m pip install --quiet --editable "$root${1:+[$1]}" >"$stamp.log" 2>&1 || {
        cat "$stamp.log" >&2
        exit 1
    }
    mv "$stamp.log" "$stamp"
    touch "$stamp"
}
