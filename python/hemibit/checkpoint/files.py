"""Finding a checkpoint's files and reading their headers."""

import json
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any, Final

from hemibit.checkpoint.manifest import METHOD
from hemibit.checkpoint.tensor_files import Header, StoredTensor, read_header

CONFIG: Final = "config.json"
WEIGHTS: Final = "model.safetensors"
INDEX: Final = "model.safetensors.index.json"
_MAX_JSON_MIB: Final = 100


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"cannot read {path}: no such file")
    if path.stat().st_size > _MAX_JSON_MIB << 20:
        raise ValueError(f"{path} is over the limit of {_MAX_JSON_MIB} MiB")
    return parse_json(path.read_bytes(), path)


def parse_json(text: bytes | str, where: object) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise ValueError(f"{where} must hold a JSON object, got {type(document).__name__}")
    return document


def read_weights(path: Path) -> Header:
    """The tensors of a file, of an index's shards, or of the one or the other in a folder."""
    if path.is_dir():
        found = [path / name for name in (WEIGHTS, INDEX) if (path / name).exists()]
        if not found:
            pickled = any(path.glob("pytorch_model*.bin"))
            hint = "; its .bin files are pickles, which hemibit does not open" if pickled else ""
            raise FileNotFoundError(f"{path} has neither {WEIGHTS} nor {INDEX}{hint}")
        path = found[0]
    return _read_shards(path) if path.name.endswith(".index.json") else read_header(path)


def merge(headers: Iterable[Header]) -> Header:
    tensors: dict[str, StoredTensor] = {}
    metadata: dict[str, str] = {}
    for header in headers:
        if twice := header.tensors.keys() & tensors.keys():
            name = min(twice)
            raise ValueError(f"both {tensors[name].path} and {header.tensors[name].path} hold {name}")
        tensors |= header.tensors
        metadata |= header.metadata
    return Header(tensors, metadata)


def read_index(index: Path) -> dict[str, str]:
    """The file of each tensor, which is a safetensors file in the index's folder."""
    places = read_json(index).get("weight_map")
    if not places or not isinstance(places, dict) or not all(isinstance(v, str) for v in places.values()):
        raise ValueError(f"{index} must have a weight_map that gives the file of each tensor")
    # Only the name is checked and links are allowed, because every file in Hugging Face's cache is a link.
    for shard in map(PurePosixPath, set(places.values())):
        if shard.is_absolute() or ".." in shard.parts:
            raise ValueError(f"{index} points outside its folder, to {str(shard)!r}")
        if shard.suffix != ".safetensors":
            raise ValueError(f"{index} names {str(shard)!r}, which is not a .safetensors file")
    return places


def _read_shards(index: Path) -> Header:
    places = read_index(index)
    merged = merge(map(read_header, sorted({index.parent / shard for shard in set(places.values())})))
    for name, shard in places.items():
        if name not in merged.tensors:
            raise ValueError(f"{index.parent / shard} lacks {name}, which {index.name} places there")
    described = read_json(index).get("metadata")
    if isinstance(described, dict) and isinstance(manifest := described.get(METHOD), str) and manifest:
        return Header(merged.tensors, merged.metadata | {METHOD: manifest})
    return merged
