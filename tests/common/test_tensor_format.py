"""Our own writer of safetensors files, against the library's reader."""

import torch
from safetensors.torch import load_file

from ef21.common.protocol.manifest import DTYPES
from ef21.common.protocol.spans import byte_view
from ef21.common.storage.tensor_format import write_file


def test_every_bit_comes_back_and_zeros_take_no_room(tmp_path):
    patchy = torch.zeros(5 << 20)
    patchy[(2 << 20) - 1] = -0.0
    tensors = {name: torch.arange(6).view(2, 3).to(dtype).T for name, dtype in DTYPES.items()}
    tensors |= {"patchy": patchy, "scalar": torch.tensor(2.0), "empty": torch.empty(0, 3)}
    tensors["zeros at the end"] = torch.zeros(9, dtype=torch.uint8)
    path = tmp_path / "file"
    write_file(path, tensors, {"key": "välue"})
    loaded = load_file(path)
    assert loaded.keys() == tensors.keys()
    for key, tensor in tensors.items():
        assert (loaded[key].dtype, loaded[key].shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(byte_view(loaded[key]), byte_view(tensor))
    with (tmp_path / "hole").open("wb") as file:
        file.truncate(1 << 20)
    if not (tmp_path / "hole").stat().st_blocks:
        assert 512 * path.stat().st_blocks < patchy.nbytes / 4
