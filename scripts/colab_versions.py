"""Run the explorer's browser tests with a kernel on the versions that Colab pins.

    python scripts/colab_versions.py [pytest options]

The packages go into a temporary folder that only the tests' kernel sees; the environment is not changed.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

PINNED = ["ipywidgets==7.7.1", "ipykernel==6.17.1", "ipython==7.34.0", "jupyter-client==7.4.9"]
# The page's half of ipywidgets 7, and what the pinned packages need beyond a current environment.
NEEDED = [
    "jupyterlab-widgets<2",
    "ipython-genutils",
    "backcall",
    "decorator",
    "entrypoints",
    "nest-asyncio",
    "pickleshare",
]


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
        subprocess.run([*install, *PINNED, *NEEDED], check=True)
        return subprocess.run(
            [sys.executable, "-m", "pytest", "tests/ui", "-m", "browser", *sys.argv[1:]],
            cwd=Path(__file__).parent.parent,
            env=os.environ | {"EXPLORER_KERNEL_PACKAGES": folder},
        ).returncode


if __name__ == "__main__":
    sys.exit(main())
