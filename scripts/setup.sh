# Sourced by the other scripts: `setup EXTRAS` makes .venv if need be, installs this checkout in it and activates it.
setup() {
  cd "$(dirname "${BASH_SOURCE[0]}")/.."
  [ -d .venv ] || "${PYTHON:-python3}" -m venv .venv
  . .venv/bin/activate
  python -m pip install --quiet --editable ".[$1]"
}
