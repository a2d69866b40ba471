"""Check that the package and each extra install from wheels alone, on macOS on Arm and on Windows.

    python scripts/other_machines.py [--python 3.12]

It asks the package index through uv, and installs nothing.
"""

import argparse
import os
import subprocess
import sys
import tomllib
from pathlib import Path

PROJECT = Path(__file__).parents[1] / "pyproject.toml"
PLATFORMS = ("aarch64-apple-darwin", "x86_64-pc-windows-msvc")
OLDEST_MACOS = "14.0"
"""That of torch's wheels."""


def why_unresolved(platform: str, python: str, extra: str | None) -> str:
    command = [
        sys.executable,
        "-m",
        "uv",
        "pip",
        "compile",
        "--quiet",
        str(PROJECT),
        "--only-binary",
        ":all:",
    ]
    command += [
        "--python-platform",
        platform,
        "--python-version",
        python,
        *(["--extra", extra] if extra else []),
    ]
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": OLDEST_MACOS}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    return (done.stderr.strip() or f"uv ended with {done.returncode}") if done.returncode else ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--python", default="3.12")
    python = parser.parse_args().python
    extras = tomllib.loads(PROJECT.read_text(encoding="utf-8"))["project"]["optional-dependencies"]
    failed = False
    for platform in PLATFORMS:
        for extra in (None, *extras):
            problem = why_unresolved(platform, python, extra)
            print(f"{platform}, {extra or 'no extra'}: {problem or 'resolves'}", flush=True)
            failed |= bool(problem)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
