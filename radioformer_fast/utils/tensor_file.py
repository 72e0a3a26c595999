"""Safetensors files with a header that records their kind, format version and checksum. Loading one runs no code."""

import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from .atomic_io import write_atomically

FORMAT_VERSIONS = {"weights": 2, "checkpoint": 2}  # the versions that are written; all earlier ones are readable
HEADER_KEY = "radioformer"  # in the safetensors metadata

type Metadata = dict[str, Any]  # a JSON object


class TensorFile(NamedTuple):
    tensors: dict[str, Tensor]
    metadata: Metadata
    version: int


def save_tensor_file(path: Path, kind: str, tensors: dict[str, Tensor], metadata: Metadata) -> None:
    """Writes `tensors` and `metadata` to `path` atomically. `kind` is a key of FORMAT_VERSIONS."""
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    header = {"kind": kind, "version": FORMAT_VERSIONS[kind], "crc32": _compute_checksum(tensors), "notes": metadata}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(tensors, {HEADER_KEY: json.dumps(header)}))


def load_tensor_file(path: Path, kind: str) -> TensorFile:
    """Reads and verifies a file of the expected `kind`. Tensor names are those of the file's format version."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[HEADER_KEY])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        stored_kind = header["kind"]
        version = header["version"]
        checksum = header["crc32"]
        metadata = header["notes"]
    except (safetensors.SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged or is not a radioformer {kind} file ({error})") from error
    if stored_kind != kind:
        raise ValueError(f"{path} is a {stored_kind} file, not a {kind} file")
    if version not in range(1, FORMAT_VERSIONS[kind] + 1):
        raise ValueError(
            f"{path} has {kind} format {version}, and this release reads up to {FORMAT_VERSIONS[kind]}: "
            "upgrade radioformer-fast"
        )
    if checksum != _compute_checksum(tensors):
        raise ValueError(f"{path} is damaged: its {kind} data does not match its checksum")
    return TensorFile(tensors, metadata, version)


def _compute_checksum(tensors: dict[str, Tensor]) -> int:
    """Returns the CRC-32 of the tensors' bytes, in the order of their names."""
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, checksum)
    return checksum
