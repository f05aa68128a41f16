"""A bad network file is named with the cause, and changes no parameter."""

import io
import random
import re
import zipfile
from pathlib import Path

import h5py
import pytest

import nnlayers as nn
from nnlayers.io.nnp import NnpLoader
from tests.support.caps import capped

NNP = Path(__file__).with_name("nnabla_files") / "network.nnp"
with zipfile.ZipFile(NNP) as original:
    MEMBERS = {name: original.read(name) for name in original.namelist()}
TEXT = " ".join(MEMBERS["network.nntxt"].decode().split())


def archive(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as writer:
        for name, data in members.items():
            writer.writestr(name, data)
    return file.getvalue()


def edited(old, new):
    assert old in TEXT
    return archive(MEMBERS | {"network.nntxt": TEXT.replace(old, new, 1)})


def load(data):
    file = io.BytesIO(data)
    file.name = "model.nnp"
    loader = NnpLoader(file)
    return [loader.get_network(name) for name in loader.get_network_names()]


def sparse_parameters():
    file = io.BytesIO()
    with h5py.File(file, "w") as root:
        root.create_dataset("w", (2**26,), "f4", chunks=True).attrs["need_grad"] = True
    return file.getvalue() + bytes(4 << 20)


def misnamed_parameters():
    file = io.BytesIO(MEMBERS["parameter.h5"])
    with h5py.File(file, "a") as root:
        root.create_dataset(b"w\xff", (1,), "f4").attrs["need_grad"] = True
    return file.getvalue()


BAD = {
    "is empty": lambda: b"",
    "not a zip file": lambda: NNP.read_bytes()[:-30],
    "holds no network": lambda: archive({"notes.txt": "hello"}),
    "says '7.0'": lambda: archive(MEMBERS | {"nnp_version.txt": "7.0\n"}),
    "network.nntxt is cut off": lambda: archive(MEMBERS | {"network.nntxt": TEXT[:500]}),
    "not a network text": lambda: archive({"network.nntxt": "a {" * 5000}),
    "parameter.h5 is cut off": lambda: archive(MEMBERS | {"parameter.h5": b"\x89HDF"}),
    "declares 268,435,456 bytes": lambda: archive(MEMBERS | {"parameter.h5": sparse_parameters()}),
    "name .* is not UTF-8": lambda: archive(MEMBERS | {"parameter.h5": misnamed_parameters()}),
    "no such operation": lambda: edited('"ReLU"', '"Mystery"'),
    "does not declare": lambda: edited('input: "x"', 'input: "z"'),
    "has a cycle": lambda: edited('input: "x"', 'input: "y"'),
    "computes 'y' twice": lambda: edited('output: "features"', 'output: "y"'),
    "limits are": lambda: edited("dim: -1 dim: 2", "dim: -1 dim: 99999999999"),
    "cells around a point": lambda: edited("pad { dim: 1", "pad { dim: 2147483648"),
    "must not be negative": lambda: edited("dim: -1 dim: 2", "dim: -1 dim: -2"),
    "its values have shape": lambda: edited("dim: 3 dim: 2 dim: 3", "dim: 3 dim: 1 dim: 3"),
    "values are missing": lambda: archive(
        MEMBERS | {"network.nntxt": TEXT.replace("affine/b", "affine/c")}
    ),
    "does not give 3 outputs": lambda: edited("split_param { axis: 2", "split_param { axis: 0"),
    "has loops": lambda: edited("batch_size: 4", 'batch_size: 4 repeat_info { id: "t" times: 2 }'),
}


@pytest.mark.parametrize("cause", BAD)
def test_the_cause_is_named(cause):
    with pytest.raises(nn.FileFormatError, match=f"model.nnp.*{cause}"):
        load(BAD[cause]())
    assert not nn.get_parameters(grad_only=False)


def test_a_declared_size_is_refused_before_reading():
    data = bytearray(archive(MEMBERS))
    entry = data.rindex(b"PK\x01\x02")
    data[entry + 24 : entry + 28] = (2**31).to_bytes(4, "little")
    with pytest.raises(nn.FileFormatError, match="past the limit"):
        load(bytes(data))


def test_an_unknown_network_lists_the_known():
    with pytest.raises(KeyError, match=r"only \['main'\]"):
        NnpLoader(NNP).get_network("other")


def test_a_repacked_archive_is_read_in_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "\ufeff" + MEMBERS["network.nntxt"].decode().replace("\n", "\r\n")
    members = {
        "../up/NETWORK.NNTXT": text + 'training_config { max_epoch: 3 }\r\ndataset { uri: "a" }',
        "../up/parameter.h5": MEMBERS["parameter.h5"],
        "__MACOSX/._parameter.h5": b"\0\5",
    }
    (network,) = load(archive(members))
    assert network.outputs["y"].shape == (4, 2)
    assert not list(tmp_path.iterdir())
    assert not (tmp_path.parent / "up").exists()


@pytest.mark.filterwarnings("ignore:.*has no values")
@pytest.mark.parametrize("rounds", [60, pytest.param(5000, marks=pytest.mark.slow)])
def test_damage_loads_or_raises_a_format_error(rounds):
    rng, words, whole = random.Random(0), TEXT.split(), NNP.read_bytes()
    numbers = ["0", "-1", "-7", "1", "3", "70", "2147483648", "9223372036854775807", "1e30"]
    members = MEMBERS | {"network.protobuf": NNP.with_suffix(".protobuf").read_bytes()}
    refused = 0
    for _ in range(rounds):
        kind = rng.random()
        if kind < 0.2:
            data = bytearray(whole)
            data[rng.choice([rng.randrange(100), -rng.randrange(1, 250)])] = rng.randrange(256)
        elif kind < 0.5:
            # Packed after the damage, or the archive's checksum would hide it from the reader.
            name = rng.choice(list(members))
            member = bytearray(members[name])
            member[rng.randrange(len(member))] = rng.randrange(256)
            beside = {} if name == "network.protobuf" else MEMBERS
            data = archive(beside | {name: bytes(member)})
        else:
            damaged = list(words)
            at = rng.choice([i for i, word in enumerate(words) if re.match(r'["\d-]', word)])
            strings = [word for word in words if word.startswith('"')]
            damaged[at] = rng.choice(strings if words[at].startswith('"') else numbers)
            data = archive(MEMBERS | {"network.nntxt": " ".join(damaged)})
        nn.clear_parameters()
        with capped(mebibytes=64):
            try:
                load(bytes(data))
            except nn.FileFormatError:
                refused += 1
                assert not nn.get_parameters(grad_only=False)
    assert 0 < refused < rounds
