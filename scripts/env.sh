# Sourced by the other scripts: installs programs, and makes .venv when it is missing or out of date.
# shellcheck shell=sh

root=$(cd "$(dirname "$0")/.." && pwd)
venv=$root/.venv
# The pins hold on Linux alone. mitmproxy's parts for other systems are separate packages, which can lag behind a release.
if [ "$(uname 2>/dev/null)" = Linux ]; then pins=$root/scripts/constraints.txt; else pins=/dev/null; fi

has() {
    command -v "$1" >/dev/null 2>&1
}

# from_conda_forge PREFIX ARGUMENTS...
from_conda_forge() {
    prefix=$1
    shift
    for conda in micromamba mamba conda; do
        if has "$conda"; then
            if [ -d "$prefix/conda-meta" ]; then verb=install; else verb=create; fi
            "$conda" "$verb" --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$@" >&2
            return
        fi
    done
    echo "Found no micromamba, mamba or conda on PATH." >&2
    return 1
}

from_debian() {
    has apt-get && [ "$(id -u)" = 0 ] || return 1
    apt-get update -qq >&2 && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" >/dev/null
}

is_recent() {
    "$1" -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 12))' >/dev/null 2>&1
}

python_candidates() {
    printf '%s\n' python3.13 python3.12 python3.14 python3 python
    uv python find --no-project --system '>=3.12' 2>/dev/null
    pyenv_root=$(pyenv root 2>/dev/null || echo "${PYENV_ROOT:-${HOME:-}/.pyenv}")
    printf '%s\n' "$pyenv_root"/versions/*/bin/python | sort -r
}

first_recent_python() {
    python_candidates | while IFS= read -r candidate; do
        if is_recent "$candidate"; then
            echo "$candidate"
            break
        fi
    done
}

# Sets $python, or exits with advice.
find_python() {
    python=$(set +e; first_recent_python)
    if [ -z "$python" ]; then
        echo "mitmcodex needs Python 3.12 or newer with its venv module, and found none on PATH, in uv or in pyenv." >&2
        echo "Get one with 'uv python install 3.13', 'pyenv install 3.13' or your package manager, then run this again." >&2
        exit 1
    fi
}

make_venv() {
    find_python
    echo "Making .venv with $("$python" --version)" >&2
    "$python" -m venv --clear "$venv"
}

# Prints a checksum of what an install depends on.
install_inputs() {
    { echo "$root"; cat "$root/pyproject.toml" "$root/scripts/constraints.txt"; } | cksum
}

# ensure_env [EXTRAS]: installs the project with these comma-separated extras.
ensure_env() {
    inputs=$(install_inputs)
    stamp=$venv/installed-${1:-base}
    if [ "$(cat "$stamp" 2>/dev/null)" != "$inputs" ] || [ ! -x "$venv/bin/python" ]; then
        is_recent "$venv/bin/python" || make_venv
        echo "Installing mitmcodex${1:+[$1]} into .venv" >&2
        log=$venv/install.log
        if ! "$venv/bin/python" -m pip install -c "$pins" -e "$root${1:+[$1]}" >"$log" 2>&1 </dev/null; then
            tail -n 20 "$log" >&2
            echo "The install failed. The whole log is in $log." >&2
            exit 1
        fi
        echo "$inputs" >"$stamp"
        echo "$inputs" >"$venv/installed-base"
    fi
}
