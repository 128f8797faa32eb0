"""A small trained model at the cost of a large one, so that real calls can be timed at a real size."""

from pathlib import Path

import gguf
import numpy as np

from proxy.core.errors import InputError


def write_with_ballast(source: Path, target: Path, times: int) -> None:
    """Each feed-forward layer becomes `times` as wide.

    The new columns of its down projection are zero, so the logits stay as they were.
    """
    reader = gguf.GGUFReader(source)
    names = {tensor.name for tensor in reader.tensors}
    if "blk.0.ffn_gate.weight" not in names or "blk.0.ffn_gate.bias" in names:
        raise InputError(f"--ballast needs gated feed-forward layers, which {source.name} lacks")
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            value = field.contents()
            if name.endswith("feed_forward_length"):
                value = (np.array(value) * times).tolist()
            item_type = field.types[-1] if len(field.types) > 1 else None
            writer.add_key_value(name, value, field.types[0], item_type)
    for tensor in reader.tensors:
        data = tensor.data
        if ".ffn_gate." in tensor.name or ".ffn_up." in tensor.name:
            data = np.tile(data, (times, 1))
        elif ".ffn_down." in tensor.name:
            data = np.pad(data, ((0, 0), (0, data.shape[1] * (times - 1))))
        writer.add_tensor(tensor.name, data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
