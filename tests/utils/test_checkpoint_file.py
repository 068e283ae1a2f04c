import os
from pathlib import Path

import pytest
import torch

from instep import Refused
from instep.utils import checkpoint_file


def test_every_flipped_byte_and_every_cut_is_noticed():
    path, broken = Path("a.pt"), Path("broken.pt")
    checkpoint_file.write(path, {"model": {"w": torch.arange(5.0)}})
    assert checkpoint_file.read(path)["model"]["w"].tolist() == [0, 1, 2, 3, 4]
    content = path.read_bytes()
    for place in range(len(content)):
        for damaged in (
            content[:place],
            content[:place] + bytes([content[place] ^ 0x41]) + content[place + 1 :],
        ):
            broken.write_bytes(damaged)
            assert not checkpoint_file.is_whole(broken), place


def test_a_large_tensor_comes_back_whole():
    weights = torch.rand(9_000_001)
    checkpoint_file.write(Path("a.pt"), {"w": weights})
    assert torch.equal(checkpoint_file.read(Path("a.pt"))["w"], weights)


class Hostile:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_pickled_code_is_never_run():
    torch.save({"format": 1, "x": Hostile()}, "a.pt")
    with pytest.raises(Refused, match="more than tensors"):
        checkpoint_file.read(Path("a.pt"))
    assert not Path("ran").exists()
