import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nnlayers as nn

NAMES = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
IMAGES = np.random.default_rng(0).integers(0, 256, (6, 4, 3, 32, 32), np.uint8)
LABELS = np.arange(24, dtype=np.uint8).reshape(6, 4) % 10


def write_binary(folder):
    for name, images, labels in zip(NAMES, IMAGES, LABELS, strict=True):
        np.column_stack([labels, images.reshape(4, -1)]).tofile(folder / f"{name}.bin")


def write_pickles(folder):
    for name, images, labels in zip(NAMES, IMAGES, LABELS, strict=True):
        batch = {b"labels": labels.tolist(), b"data": images.reshape(4, -1)}
        (folder / name).write_bytes(pickle.dumps(batch, protocol=3))


@pytest.mark.parametrize("write", [write_binary, write_pickles])
def test_both_versions_from_their_folder_or_the_one_above(tmp_path, write):
    (folder := tmp_path / "cifar-10-batches").mkdir()
    write(folder)
    for train, test in (nn.data.cifar10(folder), nn.data.cifar10(str(tmp_path))):
        assert_array_equal(train.images, IMAGES[:5].reshape(20, 3, 32, 32), strict=True)
        assert_array_equal(train.labels, LABELS[:5].reshape(20, 1), strict=True)
        assert_array_equal(test.images, IMAGES[5])


@pytest.mark.parametrize(
    ("write", "damage", "message"),
    [
        (write_binary, lambda whole: whole[:-1], "not whole records"),
        (write_binary, lambda whole: b"", "has 0 bytes"),
        (write_binary, lambda whole: b"\x0c" + whole[1:], "label 12"),
        (write_pickles, lambda whole: whole[:-99], "not a batch of CIFAR-10"),
    ],
)
def test_a_damaged_batch_is_named(tmp_path, write, damage, message):
    write(tmp_path)
    (path,) = tmp_path.glob("data_batch_2*")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(nn.FileFormatError, match=f"data_batch_2.*{message}"):
        nn.data.cifar10(tmp_path)


def test_a_pickle_calls_nothing(tmp_path, capsys):
    class Talkative:
        def __reduce__(self):
            return print, ("called",)

    write_pickles(tmp_path)
    (tmp_path / "test_batch").write_bytes(pickle.dumps(Talkative()))
    with pytest.raises(nn.FileFormatError, match="test_batch"):
        nn.data.cifar10(tmp_path)
    assert not capsys.readouterr().out


def test_a_folder_without_batches(tmp_path):
    with pytest.raises(FileNotFoundError, match="has no test_batch"):
        nn.data.cifar10(tmp_path)
