import functools
import gzip
import hashlib
import http.server
import random
import threading

import numpy as np
import pytest

import nnlayers as nn
from nnlayers.data import digits, mnist, read_idx
from tests.support.caps import capped

IMAGES, LABELS = np.arange(24, dtype=np.uint8).reshape(2, 3, 4), np.array([7, 1], np.uint8)
ARRAYS = dict(zip(digits._CHECKSUMS, [IMAGES, LABELS, IMAGES[:1], LABELS[:1]], strict=True))


def idx(array, code=0x08):
    return (
        bytes([0, 0, code, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
    )


def write_set(folder, spell=lambda name: f"{name}.gz", pack=gzip.compress):
    for name, array in ARRAYS.items():
        path = folder / spell(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pack(idx(array)))


def assert_is_the_set(found):
    np.testing.assert_array_equal(found.train.images, IMAGES[:, None])
    assert found.train.labels.tolist() == [[7], [1]] and found.test.labels.tolist() == [[7]]


def test_the_sample():
    (images, labels), test = mnist()
    assert (images.shape, images.dtype) == ((8000, 1, 28, 28), np.uint8)
    assert labels[:5, 0].tolist() == [5, 0, 4, 1, 9]
    assert test.images.shape == (1000, 1, 28, 28) and set(test.labels.flat) == set(range(10))


@pytest.mark.parametrize(
    ("spell", "pack"),
    [
        (lambda name: name, bytes),
        (lambda name: f"{name}.gz", bytes),  # Browsers unpack, and keep the name.
        (lambda name: name.upper().replace("-", "_") + ".GZ", gzip.compress),
        (lambda name: name.replace("-idx", ".idx").replace("t10k", "test"), bytes),
        (lambda name: f"{name}/{name}", bytes),
        (lambda name: f"MNIST/raw/{name}.gz", gzip.compress),
    ],
)
def test_usual_spellings(tmp_path, spell, pack):
    write_set(tmp_path, spell, pack)
    assert_is_the_set(mnist(tmp_path))


def test_problems_with_a_folder_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="has no train-images-idx3-ubyte"):
        mnist(tmp_path)
    write_set(tmp_path / "digits")
    write_set(tmp_path / "fashion")
    with pytest.raises(ValueError, match=r"both .*digits and .*fashion"):
        mnist(tmp_path)
    (tmp_path / "digits/t10k-labels-idx1-ubyte.gz").write_bytes(idx(LABELS))
    with pytest.raises(nn.FileFormatError, match=r"t10k-labels.*\(2,\).*1 images"):
        mnist(tmp_path / "digits")


@pytest.mark.parametrize(("code", "dtype"), [(0x09, "i1"), (0x0C, ">i4"), (0x0E, ">f8")])
def test_idx_types(tmp_path, code, dtype):
    (path := tmp_path / "file").write_bytes(idx(np.array([[-3, 100]], dtype), code))
    assert read_idx(path).tolist() == [[-3, 100]] and read_idx(path).dtype.isnative


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "is empty"),
        (idx(IMAGES)[:-1], "cut off: 23 of the 24 bytes"),
        (idx(IMAGES)[:6], "cut off"),
        (gzip.compress(idx(IMAGES))[:-4], "cut off"),
        (idx(IMAGES) + b"\0", "more values"),
        (b"<html>", "not an IDX file"),
        (b"\0\0\x08\x03" + b"\xff" * 12, "past the limit"),
    ],
    ids=range(7),
)
def test_a_bad_idx_file_is_named(tmp_path, contents, cause):
    (path := tmp_path / "digits").write_bytes(contents)
    with pytest.raises(nn.FileFormatError, match=f"digits.*{cause}"):
        read_idx(path)


@pytest.mark.parametrize("rounds", [600, pytest.param(50_000, marks=pytest.mark.slow)])
def test_fuzzed_idx_files_give_an_array_or_a_clear_error(tmp_path, rounds):
    rng, path, arrays = random.Random(0), tmp_path / "fuzzed", 0

    def mutated(contents):
        contents = bytearray(contents)
        for _ in range(rng.randrange(3)):
            start = rng.randrange(len(contents) + 1)
            new = rng.choice([b"", b"\0", b"\0" * 4, b"\x04", b"\xff", rng.randbytes(1)])
            contents[start : start + rng.choice([0, 1, len(new), 30])] = new
        return bytes(contents)

    for _ in range(rounds):
        plain = mutated(idx(rng.choice([IMAGES, LABELS, IMAGES[:0]])))
        packed = mutated(gzip.compress(plain, mtime=0))
        path.write_bytes(rng.choice([plain, packed]))
        with capped(mebibytes=16):
            try:
                assert plain.endswith(read_idx(path).tobytes())
                arrays += 1
            except nn.FileFormatError as error:
                assert str(path) in str(error)
    assert 0 < arrays < rounds


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """The address of a server on loopback for `tmp_path / "served"`."""
    write_set(tmp_path / "served")
    sums = {name: hashlib.sha256(array.tobytes()).hexdigest() for name, array in ARRAYS.items()}
    monkeypatch.setattr(digits, "_CHECKSUMS", sums)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_download_fetches_only_what_is_missing(tmp_path, mirror, capsys):
    assert_is_the_set(mnist(tmp_path / "new", download=True, mirror=mirror))
    assert capsys.readouterr().err.count("GET /") == 4
    (tmp_path / "new/t10k-labels-idx1-ubyte.gz").unlink()
    assert_is_the_set(mnist(tmp_path / "new", download=True, mirror=mirror))
    log = capsys.readouterr().err
    assert log.count("GET /") == 1 and "100%" in log


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(gzip.compress(idx(IMAGES + 1))), "its checksum"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "cut off"),
        (lambda path: path.write_bytes(bytes(2000)), "longer than 1,000"),
        (lambda path: path.unlink(), "Error 404"),
    ],
)
def test_a_bad_download_is_not_kept(tmp_path, mirror, damage, cause, monkeypatch):
    monkeypatch.setattr(digits, "_MAX_DOWNLOAD", 1000)
    damage(tmp_path / "served/train-images-idx3-ubyte.gz")
    with pytest.raises(OSError, match=f"{mirror}/train-images.*{cause}"):
        mnist(tmp_path / "new", download=True, mirror=mirror)
    assert not list((tmp_path / "new").iterdir())
