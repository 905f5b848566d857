"""Data sets, each as `((x_train, y_train), (x_test, y_test))`.

Inputs are float32 from 0 to 1, and labels are int32 counted from 0.
"""

import gzip
import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pooch

Examples: TypeAlias = tuple[np.ndarray, np.ndarray]
Splits: TypeAlias = tuple[Examples, Examples]

DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")
"""Where Debian's `dataset-fashion-mnist` puts the files."""

FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)


class DataError(ValueError):
    """A data set's files are missing, damaged or not the ones asked for."""


@dataclass(frozen=True)
class Source:
    """Where a data set in MNIST's format lives, and how to know it.

    Attributes:
        name: What it is called.
        url: The folder that holds the gzipped `FILES`.
        md5s: Their checksums, in the order of `FILES`.
        first_test_labels: These tell data sets apart, as the files' names and sizes do not.
    """

    name: str
    url: str
    md5s: tuple[str, ...]
    first_test_labels: tuple[int, ...]


FASHION_MNIST = Source(
    "Fashion-MNIST",
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    (
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    ),
    (9, 2, 1, 1, 6, 1, 4, 6, 5, 7),
)

MNIST = Source(
    "MNIST",
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    (
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    ),
    (7, 2, 1, 0, 4, 1, 4, 9, 5, 9),
)


def digits() -> Splits:
    """scikit-learn's 8×8 handwritten digits as rows of 64: 1,347 to train and 450 to test."""
    from sklearn.datasets import load_digits  # a second to import, which only this loader needs
    from sklearn.model_selection import train_test_split

    x, y = load_digits(return_X_y=True)
    x, y = (x / 16).astype(np.float32), y.astype(np.int32)
    x_train, x_test, y_train, y_test = train_test_split(x, y, stratify=y, random_state=0)
    return (x_train, y_train), (x_test, y_test)


def fashion_mnist(folder: str | Path | None = None) -> Splits:
    """Fashion-MNIST as `(n, 28, 28, 1)` images: 60,000 to train and 10,000 to test.

    It comes from `folder`, else from Debian's package, else by a download that is kept.
    """
    if folder is None and DEBIAN_FASHION.is_dir():
        folder = DEBIAN_FASHION
    return _load(FASHION_MNIST, folder)


def mnist(folder: str | Path | None = None) -> Splits:
    """MNIST as `(n, 28, 28, 1)` images, from `folder`, else by a download that is kept."""
    return _load(MNIST, folder)


def _load(source: Source, folder: str | Path | None) -> Splits:
    if folder is None:
        paths = [_download(source, *file) for file in zip(FILES, source.md5s, strict=True)]
    else:
        paths = [_find(Path(folder).expanduser(), name) for name in FILES]
    train, test = _examples(*paths[:2]), _examples(*paths[2:])
    for other in (FASHION_MNIST, MNIST):
        if other.name != source.name and tuple(test[1][:10]) == other.first_test_labels:
            raise DataError(f"{folder} holds {other.name}, expected {source.name}")
    return train, test


def _download(source: Source, name: str, md5: str) -> Path:
    url, cache = f"{source.url}{name}.gz", pooch.os_cache("jaxnet") / source.name
    try:
        return Path(pooch.retrieve(url, f"md5:{md5}", fname=f"{name}.gz", path=cache))
    except (OSError, ValueError) as error:
        raise DataError(
            f"could not download {url}: {error}\nName a folder that holds {source.name} instead."
        ) from error


def _find(folder: Path, name: str) -> Path:
    """The file as downloads, unzip tools, Kaggle (a dot, a subfolder) or torchvision leave it."""
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder, expected one that holds {', '.join(FILES)}")
    for place in (folder, folder / name, folder / "raw"):
        for stem in (name, name.replace("-idx", ".idx")):
            for path in (place / stem, place / f"{stem}.gz"):
                if path.is_file():
                    return path
    raise DataError(f"{folder} holds neither {name} nor {name}.gz")


def _examples(images_path: Path, labels_path: Path) -> Examples:
    images, labels = _read_idx(images_path, axes=3), _read_idx(labels_path, axes=1)
    if len(images) != len(labels):
        raise DataError(
            f"{images_path} has {len(images)} images, but {labels_path} has {len(labels)} labels"
        )
    if (labels > 9).any():
        raise DataError(f"{labels_path} holds the label {labels.max()}, expected 0 to 9")
    return np.divide(images[..., None], 255, dtype=np.float32), labels.astype(np.int32)


def _read_idx(path: Path, axes: int) -> np.ndarray:
    """An IDX file of bytes: 0, 0, 8, the number of axes, their big-endian sizes, the data."""
    content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):  # not by name: browsers unpack a file and keep its .gz
        try:
            content = gzip.decompress(content)
        except (EOFError, OSError, zlib.error) as error:
            raise DataError(f"{path} is truncated or damaged: {error}") from error
    start = 4 + 4 * axes
    if len(content) < start:
        raise DataError(f"{path} is truncated: {len(content)} bytes are too few for a header")
    if content[:4] != bytes([0, 0, 8, axes]):
        kind = "labels" if axes == 1 else "images"
        raise DataError(f"{path} starts with {content[:16]!r}, expected an IDX file of {kind}")
    shape = np.frombuffer(content, ">u4", count=axes, offset=4).tolist()
    found, promised = len(content) - start, math.prod(shape)
    if found != promised:
        fault = "truncated" if found < promised else "too long"
        raise DataError(f"{path} is {fault}: it has {found} bytes of data, expected {promised}")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)
