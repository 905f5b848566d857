"""Named arrays as the bytes of a safetensors file. docs/checkpoints.md defines the format.

Every later release must read what this module writes.
"""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jaxnet.core.validate import printable
from jaxnet.train.data.mapped import windows
from jaxnet.train.errors import CheckpointError

VERSIONS = (1, 2, 3, 4)
"""They differ only in their notes, so a file without notes is written as 1."""

DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(jnp.bfloat16),
    "C64": np.dtype("complex64"),
}
"""What a file can hold, by safetensors' name."""


@dataclass(frozen=True)
class Contents:
    """What is in a file.

    Attributes:
        arrays: The arrays, by name.
        keys: For each array that holds a typed key's bits, the name of the key's generator.
        version: The version of the format.
    """

    arrays: dict[str, np.ndarray]
    keys: dict[str, str] = field(default_factory=dict)
    version: int = VERSIONS[0]


def require_storable(contents: Contents) -> None:
    """Refuse a dtype that a file cannot hold."""
    for name, array in contents.arrays.items():
        if array.dtype.newbyteorder("=") not in DTYPES.values():
            known = ", ".join(dtype.name for dtype in DTYPES.values())
            raise TypeError(
                f"{printable(name)} has dtype {array.dtype}, which cannot be stored; "
                f"expected one of {known}"
            )


def encode(contents: Contents) -> bytes:
    """The bytes of a file."""
    require_storable(contents)
    arrays = {name: _dense(array) for name, array in contents.arrays.items()}
    metadata = {
        "format": "jaxnet",
        "version": str(contents.version),
        "keys": json.dumps(contents.keys),
        "sha256": digest(arrays).hex(),
    }
    return safetensors.numpy.save(arrays, metadata)


def decode(content: bytes, source: object) -> Contents:
    """What `encode` was given. Errors call the file `source`."""
    try:
        tensors = safetensors.deserialize(content)
    except safetensors.SafetensorError as error:
        raise CheckpointError(
            f"{source} is truncated, corrupted or not a safetensors file: {error}"
        ) from None
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    metadata = header.get("__metadata__") or {}
    if metadata.get("format") != "jaxnet":
        raise CheckpointError(
            f"{source} is a safetensors file that jaxnet did not write; read it with safetensors"
        )
    try:
        version = int(metadata["version"])
        if version in VERSIONS:
            arrays = {
                name: np.frombuffer(t["data"], DTYPES[t["dtype"]]).reshape(t["shape"])
                for name, t in tensors
            }
            contents = Contents(arrays, dict(json.loads(metadata["keys"])), version)
            checksum = metadata["sha256"]
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{source} has a corrupted header: {error!r}") from None
    if version not in VERSIONS:
        raise CheckpointError(
            f"{source} has format version {version}, expected at most {VERSIONS[-1]}; "
            "a newer file needs a newer jaxnet"
        )
    if digest(arrays).hex() != checksum:
        raise CheckpointError(f"{source} is corrupted: its contents do not match its checksum")
    return contents


def digest(arrays: dict[str, np.ndarray], seen_as: Callable[[Any], Any] = np.dtype) -> bytes:
    """SHA-256 of the names, dtypes, shapes and values, with each dtype `seen_as` another."""
    sha = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        dtype = seen_as(array.dtype)
        sha.update(f"{name}\0{dtype.name}\0{','.join(map(str, array.shape))}\0".encode())
        for window in windows(array):
            sha.update(_dense(window.astype(dtype, copy=False)).reshape(-1).view(np.uint8).data)
    return sha.digest()


def _dense(array: np.ndarray) -> np.ndarray:
    """In row-major order and native bytes. safetensors copies memory, whatever the strides."""
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")
