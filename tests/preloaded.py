"""What the tests' fork server loads once, so that each process it forks starts in milliseconds."""

import cluster  # noqa: F401
import torch

from ef21.cli import local, main  # noqa: F401
from ef21.common.settings.resolve import resolve
from ef21.common.warm_up import load_kernels

torch.set_num_threads(1)
for uplink in ("topk:1%", "auto"):
    load_kernels(resolve({"method.uplink": uplink}, built_in=True))
