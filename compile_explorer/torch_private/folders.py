"""The starts of the paths of torch's files and of ours. The separator keeps `torchvision` from passing for torch."""

import os
from pathlib import Path

import torch

TORCH = f"{Path(torch.__file__).parent}{os.sep}"
OURS = f"{Path(__file__).parents[1]}{os.sep}"
NOT_THE_USERS = (TORCH, OURS)
