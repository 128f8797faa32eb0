"""A damaged safetensors file is refused by name, whatever the damage."""

import json

import numpy as np
import pytest

from proxy.core.errors import ModelError
from proxy.models.convert.converter import read_tensors

DATA = np.arange(6, dtype=np.float32).tobytes()
ENTRY = {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}


def file_with(header, data=DATA):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


DAMAGED = {
    "empty": b"",
    "a web page": b"<!DOCTYPE html><title>Not found</title>",
    "cut in the header": file_with({"w": ENTRY})[:20],
    "cut in the data": file_with({"w": ENTRY}, DATA[:-1]),
    "not UTF-8": (2).to_bytes(8, "little") + b"\xff\xfe",
    "no object": file_with([ENTRY]),
    "no shape": file_with({"w": {"dtype": "F32", "data_offsets": [0, 24]}}),
    "one offset": file_with({"w": ENTRY | {"data_offsets": [0]}}),
    "wrong shape": file_with({"w": ENTRY | {"shape": [2, 2]}}),
}


def test_a_sound_file_gives_its_values(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(file_with({"__metadata__": {}, "w": ENTRY}))
    assert read_tensors(tmp_path)["w"].as_float32().tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize("damage", DAMAGED)
def test_a_damaged_file_is_named(tmp_path, damage):
    (tmp_path / "model.safetensors").write_bytes(DAMAGED[damage])
    with pytest.raises(ModelError, match=r"model\.safetensors is damaged"):
        read_tensors(tmp_path)
