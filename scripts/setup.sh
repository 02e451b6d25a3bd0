# Sourced by the other scripts: `setup EXTRAS` makes .venv if need be, installs this checkout in it and activates it.
setup() {
  cd "$(dirname "${BASH_SOURCE[0]}")/.."
  [ -d .venv ] || "${PYTHON:-python3}" -m venv .venv
  . .venv/bin/activate
  # Installing compiles the core, which takes a minute, so it is done again only when its inputs have changed.
  local stamp=".venv/installed-$1-${LAPGAN_CUDA:-auto}"
  if [ ! -e "$stamp" ] || [ -n "$(find pyproject.toml CMakeLists.txt csrc -newer "$stamp")" ]; then
    echo "Installing lapgan_fast and PyTorch into .venv. The first time takes a few minutes." >&2
    python -m pip install --editable ".[$1]"
    touch "$stamp"
  fi
}
