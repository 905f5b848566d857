"""Named arrays as the bytes of a safetensors file. docs/checkpoints.md defines the format.

Every later release must read what this module writes.
"""

import hashlib
import json
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jaxnet.train.run import CheckpointError

VERSION = 1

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
    """

    arrays: dict[str, np.ndarray]
    keys: dict[str, str] = field(default_factory=dict)


def encode(contents: Contents) -> bytes:
    """The bytes of a file."""
    for name, array in contents.arrays.items():
        if array.dtype.newbyteorder("=") not in DTYPES.values():
            known = ", ".join(dtype.name for dtype in DTYPES.values())
            raise TypeError(f"{name} has dtype {array.dtype}, expected one of {known}")
    arrays = {name: _dense(array) for name, array in contents.arrays.items()}
    metadata = {
        "format": "jaxnet",
        "version": str(VERSION),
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
        if version == VERSION:
            arrays = {
                name: np.frombuffer(t["data"], DTYPES[t["dtype"]]).reshape(t["shape"])
                for name, t in tensors
            }
            contents, checksum = Contents(arrays, json.loads(metadata["keys"])), metadata["sha256"]
    except (KeyError, ValueError) as error:
        raise CheckpointError(f"{source} has a corrupted header: {error!r}") from None
    if version != VERSION:
        raise CheckpointError(
            f"{source} has format version {version}, expected {VERSION}; "
            "a newer file needs a newer jaxnet"
        )
    if digest(arrays).hex() != checksum:
        raise CheckpointError(f"{source} is corrupted: its contents do not match its checksum")
    return contents


def digest(arrays: dict[str, np.ndarray]) -> bytes:
    """SHA-256 of the names, dtypes, shapes and values."""
    sha = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        sha.update(f"{name}\0{array.dtype.name}\0{','.join(map(str, array.shape))}\0".encode())
        sha.update(_dense(array).reshape(-1).view(np.uint8).data)
    return sha.digest()


def _dense(array: np.ndarray) -> np.ndarray:
    """In row-major order and native bytes. safetensors copies memory, whatever the strides."""
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")
