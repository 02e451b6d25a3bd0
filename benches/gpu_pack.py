"""Pack what an offline machine lacks for gpu_check.py into the checkout's folder wheels/.

    python benches/gpu_pack.py --python 3.12 [--installed FILE]

That machine needs its own torch, a C++ compiler and, for the CUDA kernels, nvcc. Carry the checkout there with wheels/.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import gpu_record

FOR_THE_CHECK = ["cmake", "ninja", "hypothesis", "opencv-python-headless", "pandas", "pytest", "pytest-xdist", "scipy"]
# pip matches a platform's name exactly, so each version of glibc must be named.
PLATFORMS = ["manylinux1_x86_64", "manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 35))]


def name_of(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement, maxsplit=1)[0]).lower()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", required=True, help="the version of Python there")
    parser.add_argument("--installed", type=Path, help="the packages there, as pip freeze prints them, or just names")
    options = parser.parse_args()
    installed = {"torch", *map(name_of, options.installed.read_text().split() if options.installed else [])}
    project = tomllib.loads((gpu_record.ROOT / "pyproject.toml").read_text())
    needed = [*project["project"]["dependencies"], *project["build-system"]["requires"], *FOR_THE_CHECK]
    missing = [requirement for requirement in needed if name_of(requirement) not in installed]

    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as built:
        target = ["--only-binary=:all:", "--python-version", options.python, *(f"--platform={p}" for p in PLATFORMS)]
        if missing:
            # pip takes only wheels for another Python, and pyvips is published as source, though it is pure Python.
            pip = [sys.executable, "-m", "pip"]
            subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", built, *missing], check=True)
            subprocess.run([*pip, "download", *target, "--find-links", built, "--dest", folder, *missing], check=True)
        gpu_record.WHEELS.mkdir(exist_ok=True)
        for old in gpu_record.WHEELS.glob("*.whl"):
            old.unlink()
        for wheel in Path(folder).glob("*.whl"):
            if name_of(wheel.name.split("-")[0]) not in installed:
                shutil.move(wheel, gpu_record.WHEELS)
    # The copy of the checkout may have no history, so its commit travels with the wheels.
    gpu_record.PACKED.write_text(json.dumps({"commit": gpu_record.commit(), "digests": gpu_record.digests()}))
    sizes = [wheel.stat().st_size for wheel in gpu_record.WHEELS.glob("*.whl")]
    print(f"packed {len(sizes)} wheels, {sum(sizes) / 2**20:.0f} MiB, for commit {gpu_record.commit()}")


if __name__ == "__main__":
    main()
