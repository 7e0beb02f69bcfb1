import os
from importlib.util import find_spec

import pytest
import torch

from ef21.common import kernels
from ef21.common.kernels import portable

if not torch.cuda.is_available():
    # Triton reads this when it defines a kernel.
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(params=["numba", "torch", "interpreter", "cuda"])
def device(request, monkeypatch):
    """Routes the kernels to one backend, and gives the device for its tensors."""
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
        return "cuda"
    if request.param == "torch":
        monkeypatch.setattr(portable, "BLOCK", 700)
        monkeypatch.setattr(kernels, "_CPU", portable.Portable())
    if request.param == "interpreter":
        if find_spec("triton") is None or os.environ.get("TRITON_INTERPRET") != "1":
            pytest.skip("Triton's interpreter needs Triton, and is off where there is a GPU")
        from ef21.common.kernels import cuda

        monkeypatch.setattr(cuda, "LEAST_ROOM", 500)
        monkeypatch.setattr(cuda, "MARK_BLOCK", 1024)
        monkeypatch.setattr(kernels, "_CPU", cuda.Cuda())
    return "cpu"
