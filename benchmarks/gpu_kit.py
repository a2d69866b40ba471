"""The wheels that the GPU check needs on a machine with torch and transformers alone, and no network."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

KIT = Path(__file__).parents[1] / "build" / "gpu-kit"
MOST_BYTES = 50 * 2**20
_WITH_THEIR_NEEDS = [
    *("cloudpickle>=3", "nvtx>=0.2.10", "psutil>=5.9", "pydantic>=2.12", "python-rapidjson>=1.20"),
    *("hypothesis", "pytest"),
    *("dill", "lightning-utilities", "looseversion==1.3.0", "opt_einsum", "optree"),  # Thunder's.
]
_ALONE = ["lightning-thunder==0.2.6"]  # It would bring torch along.


def gather(python: str, machine: str) -> int:
    """Replaces the wheels for that Python once all have come, and gives their size."""
    platforms = [f"--platform=manylinux_2_{minor}_{machine}" for minor in range(17, 29)]
    target = [
        "--only-binary=:all:",
        f"--python-version={python}",
        f"--platform=manylinux2014_{machine}",
        *platforms,
    ]
    with tempfile.TemporaryDirectory() as folder:
        for wanted in (_WITH_THEIR_NEEDS, ["--no-deps", *_ALONE]):
            subprocess.run(
                [sys.executable, "-m", "pip", "download", "-q", "-d", folder, *target, *wanted], check=True
            )
        size = sum(wheel.stat().st_size for wheel in Path(folder).iterdir())
        if size > MOST_BYTES:
            raise SystemExit(
                f"The wheels take {size / 2**20:.0f} MiB, and a kit may have {MOST_BYTES >> 20}."
            )
        if (KIT / python).exists():
            shutil.rmtree(KIT / python)
        shutil.copytree(folder, KIT / python)
    return size


def site_in(folder: Path) -> Path:
    """For PYTHONPATH. A trial takes code in a folder of any other name for the user's own, and copies its state."""
    return folder / "site-packages"


def unpack(folder: Path) -> list[str]:
    """Those for this Python that it lacks, or has in an older version."""
    unpacked = []
    for wheel in sorted((KIT / "{}.{}".format(*sys.version_info)).glob("*.whl")):
        name, version = wheel.name.split("-")[:2]
        installed = next(iter(metadata.distributions(name=name)), None)
        if installed is None or _numbers(installed.version) < _numbers(version):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site_in(folder))
            unpacked.append(name)
    return unpacked


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="the version on the machine with the card")
    parser.add_argument("--machine", default="x86_64", choices=["x86_64", "aarch64"])
    parser.add_argument(
        "--unpack", type=Path, metavar="FOLDER", help="on that machine, for PYTHONPATH=FOLDER/site-packages"
    )
    options = parser.parse_args()
    if options.unpack:
        print(f"From the kit: {', '.join(unpack(options.unpack)) or 'nothing'}")
        return
    if not re.fullmatch(r"3\.\d+", options.python):
        parser.error(f"--python takes a version such as 3.12, not {options.python!r}")
    size = gather(options.python, options.machine)
    print(f"{KIT / options.python} holds {size / 2**20:.1f} MiB. Copy it along with the repository.")


if __name__ == "__main__":
    main()
