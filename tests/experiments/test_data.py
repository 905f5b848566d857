import gzip
import hashlib
import struct
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pooch
import pytest

from experiments import data

IMAGES = np.random.default_rng(0).integers(0, 256, (22, 28, 28), np.uint8)
LABELS = np.arange(22, dtype=np.uint8) % 10
ARRAYS = dict(zip(data.FILES, [IMAGES[:12], LABELS[:12], IMAGES[12:], LABELS[12:]], strict=True))
TRAIN_IMAGES, TRAIN_LABELS, _, TEST_LABELS = data.FILES


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write(folder, named=str, packed=False):
    for name, array in ARRAYS.items():
        path = folder / named(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(idx(array)) if packed else idx(array))
    return folder


def assert_loaded(splits):
    (x_train, y_train), (x_test, y_test) = splits
    assert (x_train.shape, x_train.dtype, y_test.dtype) == ((12, 28, 28, 1), np.float32, np.int32)
    np.testing.assert_allclose(np.concatenate([x_train, x_test])[..., 0], IMAGES / 255, rtol=1e-7)
    np.testing.assert_array_equal(np.concatenate([y_train, y_test]), LABELS)


def test_digits_are_scaled_and_split_without_overlap():
    (x_train, y_train), (x_test, y_test) = data.digits()
    assert (x_train.shape, x_test.shape) == ((1347, 64), (450, 64))
    assert (x_train.dtype, y_train.dtype) == (np.float32, np.int32)
    assert (x_train.min(), x_train.max(), set(y_test)) == (0, 1, set(range(10)))
    assert not {row.tobytes() for row in x_train} & {row.tobytes() for row in x_test}


@pytest.mark.parametrize(
    ("named", "packed"),
    [
        (str, False),
        ("{}.gz".format, True),
        ("{}.gz".format, False),
        (lambda name: name.replace("-idx", ".idx"), False),
        ("{0}/{0}".format, False),
        ("raw/{}".format, False),
    ],
)
def test_a_folder_as_users_keep_it(tmp_path, named, packed):
    assert_loaded(data.mnist(str(write(tmp_path, named, packed))))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (TRAIN_IMAGES, idx(IMAGES[:12])[:-5], "truncated: it has 9403 bytes .* expected 9408"),
        (TRAIN_IMAGES, idx(IMAGES[:12]) + b"0", "too long"),
        (TRAIN_IMAGES, gzip.compress(idx(IMAGES[:12]))[:-50], "truncated or damaged"),
        (TRAIN_IMAGES, b"", "truncated: 0 bytes"),
        (TRAIN_IMAGES, b"<!DOCTYPE html><title>404</title>", "DOCTYPE.*IDX file of images"),
        (TRAIN_LABELS, idx(IMAGES), "IDX file of labels"),
        (TRAIN_LABELS, idx(LABELS[:11]), "12 images, but .* 11 labels"),
        (TRAIN_LABELS, idx(LABELS[:12] + 1), "label 10"),
    ],
    ids=["short", "long", "short gzip", "empty", "web page", "swapped", "count", "from 1"],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, content, cause):
    (write(tmp_path) / name).write_bytes(content)
    with pytest.raises(data.DataError, match=cause) as caught:
        data.fashion_mnist(tmp_path)
    assert name in str(caught.value)


def test_missing_files_and_the_other_data_set(tmp_path):
    with pytest.raises(data.DataError, match="nowhere is not a folder"):
        data.mnist(tmp_path / "nowhere")
    with pytest.raises(data.DataError, match=f"neither {TRAIN_IMAGES} nor"):
        data.mnist(tmp_path)
    (write(tmp_path) / TEST_LABELS).write_bytes(idx(np.uint8([9, 2, 1, 1, 6, 1, 4, 6, 5, 7])))
    with pytest.raises(data.DataError, match="holds Fashion-MNIST, expected MNIST"):
        data.mnist(tmp_path)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder that a local server offers as Fashion-MNIST's home, with an empty cache."""
    folder = write(tmp_path / "served", "{}.gz".format, packed=True)
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder))
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    md5s = tuple(hashlib.md5((folder / f"{n}.gz").read_bytes()).hexdigest() for n in data.FILES)
    source = replace(data.FASHION_MNIST, url=f"http://127.0.0.1:{server.server_port}/", md5s=md5s)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(data, "FASHION_MNIST", source)
    monkeypatch.setattr(data, "DEBIAN_FASHION", tmp_path / "debian")
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
    yield folder
    server.shutdown()
    server.server_close()
    thread.join()


def test_a_download_is_kept(served):
    assert_loaded(data.fashion_mnist())
    for path in list(served.iterdir()):
        path.unlink()
    assert_loaded(data.fashion_mnist())


def test_a_changed_or_missing_download_is_refused(served):
    (served / f"{TRAIN_LABELS}.gz").write_bytes(gzip.compress(idx(LABELS[1:13])))
    with pytest.raises(data.DataError, match="MD5 hash"):
        data.fashion_mnist()
    (served / f"{TRAIN_LABELS}.gz").unlink()
    with pytest.raises(data.DataError, match=r"could not download .*404"):
        data.fashion_mnist()


def test_debians_copy_spares_the_download(served, tmp_path):
    write(tmp_path / "debian")
    assert_loaded(data.fashion_mnist())
    assert not (tmp_path / "cache").exists()
