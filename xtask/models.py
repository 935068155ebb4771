"""Prepares the models of `cargo xtask check-models` in the folder that it is given.

It writes `cases.json` there. Each case has the paths that lead to one model, and what the safetensors package
reads from it: each tensor's type and shape, and where its bytes lie in a plain file of them.
"""

import ctypes
import json
import math
import random
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import safetensors

MODELS = ["timm/resnet18.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2"]
INDEX = "model.safetensors.index.json"
# A scalar, empty tensors, odd sizes, and more axes than a view can have.
SHAPES = [[], [0], [3, 0, 2], [7], [3, 5], [2, 1] * 4, [1] * 38 + [2, 3]]


class Tensor(NamedTuple):
    dtype: str
    shape: list[int]
    data: bytes


def read(path: Path) -> dict[str, Tensor]:
    entries = safetensors.deserialize(path.read_bytes())
    return {name: Tensor(it["dtype"], it["shape"], bytes(it["data"])) for name, it in entries}


def write(path: Path, tensors: dict[str, Tensor]) -> None:
    """The types are named as in Python, not as in a file."""
    buffers = {name: ctypes.create_string_buffer(tensor.data) for name, tensor in tensors.items()}
    specs = {
        name: safetensors.TensorSpec(
            dtype=tensor.dtype,
            shape=tensor.shape,
            data_ptr=ctypes.addressof(buffers[name]),
            data_len=len(tensor.data),
        )
        for name, tensor in tensors.items()
    }
    safetensors.serialize_file(specs, path, metadata={"format": "pt"})


def python_types() -> dict[str, str]:
    """Python's name of each type that the package can write, by its name in a file."""
    # The package lists them only in this error.
    try:
        safetensors.TensorSpec(dtype="", shape=[], data_ptr=0, data_len=0)
    except Exception as error:
        names = str(error).split("Supported dtypes: ")[1].split(", ")
        return {safetensors.TensorSpec(dtype=it, shape=[1], data_ptr=0, data_len=0).dtype: it for it in names}
    raise RuntimeError("the safetensors package did not list its types")


def write_every_type(path: Path) -> None:
    rng, tensors = random.Random(1), {}
    for dtype in python_types().values():
        bits = re.search(r"\d+", dtype)
        # Python counts packed elements in whole bytes, along an axis that a scalar lacks.
        size = max(int(bits[0]) // 8, 1) if bits else 1
        for shape in SHAPES[1:] if dtype.endswith("_x2") else SHAPES:
            count = size * math.prod(shape)
            data = rng.randbytes(count) if bits else bytes(rng.choices([0, 1], k=count))
            tensors[f'{dtype} "é" {shape}'] = Tensor(dtype, shape, data)
    write(path, tensors)


def write_shards(folder: Path, tensors: dict[str, Tensor]) -> None:
    """Splits a model as `transformers` does when it saves one."""
    split = huggingface_hub.split_state_dict_into_shards_factory(
        dict(sorted(tensors.items())),
        get_storage_size=lambda tensor: len(tensor.data),
        filename_pattern="model{suffix}.safetensors",
        max_shard_size="10MB",
    )
    if not split.is_sharded:
        raise RuntimeError("the model was not split")
    folder.mkdir()
    types = python_types()
    for shard, names in split.filename_to_tensors.items():
        write(folder / shard, {name: tensors[name]._replace(dtype=types[tensors[name].dtype]) for name in names})
    (folder / INDEX).write_text(json.dumps({"metadata": split.metadata, "weight_map": split.tensor_to_filename}))


def case(paths: list[Path], tensors: dict[str, Tensor], plain: Path) -> dict[str, Any]:
    entries = {}
    with plain.open("wb") as file:
        for name, tensor in tensors.items():
            entries[name] = {"type": tensor.dtype, "shape": tensor.shape, "at": file.tell(), "len": len(tensor.data)}
            file.write(tensor.data)
    return {"paths": [str(path) for path in paths], "tensors": entries, "bytes": str(plain)}


def main(folder: Path) -> None:
    cases = []
    for number, model in enumerate(MODELS):
        snapshot = Path(huggingface_hub.snapshot_download(model, allow_patterns=["model.safetensors", "config.json"]))
        tensors = read(snapshot / "model.safetensors")
        paths = [snapshot / "model.safetensors", snapshot, snapshot.parent.parent]
        if model == MODELS[-1]:
            write_shards(folder / "shards", tensors)
            paths += [folder / "shards", folder / "shards" / INDEX]
        cases.append(case(paths, tensors, folder / f"{number}.bytes"))
    types = folder / "types.safetensors"
    write_every_type(types)
    cases.append(case([types], read(types), folder / "types.bytes"))
    (folder / "cases.json").write_text(json.dumps(cases))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
