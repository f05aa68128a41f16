import gzip
import io
import os
import subprocess
import sys
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
import nnlayers.solvers as S
from nnlayers.io.schema import messages
from nnlayers.parameter import get_parameter, set_parameter

FILES = Path(__file__).with_name("files")
each_format = pytest.mark.parametrize("extension", [".safetensors", ".h5", ".protobuf"])
each_nnabla_format = pytest.mark.parametrize("extension", [".h5", ".protobuf"])


def put(name, values, need_grad=True, dtype=np.float32):
    set_parameter(name, nn.Variable.from_numpy_array(np.array(values, dtype), need_grad=need_grad))


def contents():
    found = nn.get_parameters(grad_only=False).items()
    return [(name, w.shape, w.d.tolist(), w.need_grad) for name, w in found]


def fill_scope():
    put("z/W", np.arange(6).reshape(2, 3))
    put("a/é/mean", [1.5], need_grad=False)
    put("scalar", 7)
    put("empty", np.zeros((0, 2)))
    return contents()


@each_format
def test_order_values_and_flags_come_back(tmp_path, extension):
    expected, path = fill_scope(), tmp_path / f"net{extension.upper()}"
    nn.save_parameters(path)
    nn.clear_parameters()
    nn.load_parameters(str(path))
    assert contents() == expected
    assert os.listdir(tmp_path) == [path.name]


@each_format
def test_file_objects(extension):
    expected, file = fill_scope(), io.BytesIO()
    nn.save_parameters(file, extension=extension)
    nn.clear_parameters()
    message = nn.load_parameters(file, needs_proto=True, extension=extension)
    assert contents() == expected
    assert list(message.parameter[0].data) == [0, 1, 2, 3, 4, 5]


def test_a_stream_that_cannot_be_rewound_is_written():
    expected, packed = fill_scope(), io.BytesIO()
    with gzip.open(packed, "wb") as file:
        nn.save_parameters(file, extension=".h5")
    nn.clear_parameters()
    nn.load_parameters(io.BytesIO(gzip.decompress(packed.getvalue())), extension=".h5")
    assert contents() == expected


def test_an_unknown_format_gets_advice_that_can_be_followed(tmp_path):
    fill_scope()
    nn.save_parameters(file := io.BytesIO(), extension=".h5")
    (path := tmp_path / "net.pkl").write_bytes(file.getvalue())
    with pytest.raises(ValueError, match="unknown format: end its name with"):
        nn.load_parameters(path)
    with pytest.raises(nn.FileFormatError, match="pass extension="):
        nn.load_parameters(file)
    for method in (S.Adam().save_states, S.Adam().load_states):
        with pytest.raises(ValueError, match=r"pass a path that ends with one of \.h5"):
            method(io.BytesIO())


@pytest.mark.parametrize("name", ["run.h5", "run.protobuf", "run.nnp", "run.ckpt"])
def test_a_checkpoint_s_parameters_load_under_any_name(tmp_path, name):
    expected = fill_scope()
    nn.save_checkpoint(tmp_path / name)
    nn.clear_parameters()
    nn.load_parameters(tmp_path / name)
    assert contents() == expected


@each_format
def test_a_load_is_relative_to_the_scope_and_reaches_compiled_steps(tmp_path, extension, context):
    put("w", [1, 2])
    nn.save_parameters(path := tmp_path / f"net{extension}")
    put("inner/w", [0, 0])
    y = get_parameter("inner/w") * 2
    step = nn.compile(y)
    step(), step()
    with nn.parameter_scope("inner"):
        nn.load_parameters(path)
    step()
    assert y.d.tolist() == [2, 4]


@pytest.mark.parametrize("extension", [".safetensors", ".h5"])
@pytest.mark.parametrize(
    ("value", "dtype"), [(2**40 + 1, np.int64), (0.1, np.float64), (0.5, ml_dtypes.bfloat16)]
)
def test_values_of_other_types_stay_exact(tmp_path, extension, value, dtype):
    put("w", value, dtype=dtype)
    nn.save_parameters(path := tmp_path / f"net{extension}")
    put("w", 0)
    nn.load_parameters(path)
    assert get_parameter("w").d.item() == value
    assert get_parameter("w").dtype.itemsize >= 4


def test_another_program_s_safetensors_file(tmp_path):
    put("kept", [0], need_grad=False)
    tensors = {"kept": np.ones(1, np.float32), "new": np.ones(1), "count": np.ones(1, np.int64)}
    save_file(tensors, path := tmp_path / "other.safetensors")
    nn.load_parameters(path)
    assert list(nn.get_parameters()) == ["new"]
    assert get_parameter("kept").d == get_parameter("count").d == 1


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX links and modes")
def test_a_save_keeps_links_and_permissions(tmp_path):
    (target := tmp_path / "target.safetensors").touch(0o640)
    (link := tmp_path / "latest.safetensors").symlink_to(target)
    nn.save_parameters(link)
    assert link.is_symlink() and target.stat().st_size and target.stat().st_mode & 0o777 == 0o640


@each_format
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda whole: b"", "is empty"),
        (lambda whole: whole[:-3], "cut off"),
        (lambda whole: whole[:20], "cut off"),
        (lambda whole: b"<html>Not Found</html>", "not a"),
    ],
)
def test_a_bad_file_is_named_and_changes_nothing(tmp_path, extension, damage, cause):
    fill_scope()
    nn.save_parameters(path := tmp_path / f"net{extension}")
    path.write_bytes(damage(path.read_bytes()))
    get_parameter("z/W").d = -1
    before = contents()
    with pytest.raises(nn.FileFormatError, match=f"net{extension}.*{cause}"):
        nn.load_parameters(path)
    assert contents() == before


@each_format
@pytest.mark.parametrize(
    ("name", "message"),
    [("scalar", r"'scalar' has shape \(\) there, but \(2,\)"), ("scalar/b", "and a scope")],
)
def test_a_file_that_does_not_fit_changes_nothing(tmp_path, extension, name, message):
    fill_scope()
    nn.save_parameters(path := tmp_path / f"net{extension}")
    nn.clear_parameters()
    put(name, [1, 2])
    with pytest.raises(ValueError, match=message):
        nn.load_parameters(path)
    assert contents() == [(name, (2,), [1, 2], True)]


def test_bad_paths_are_named(tmp_path):
    with pytest.raises(ValueError, match=r"net\.pkl: unknown format.*\.safetensors"):
        nn.save_parameters(tmp_path / "net.pkl")
    with pytest.raises(FileNotFoundError, match=r"no folder .*missing"):
        nn.save_parameters(tmp_path / "missing" / "net.h5")
    with pytest.raises(FileNotFoundError, match=r"net\.h5"):
        nn.load_parameters(tmp_path / "net.h5")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": (2**20, 2**20), "dtype": "f4"}, "past the limit"),
        ({"shape": (1,), "dtype": "f4", "external": [("other.bin", 0, 4)]}, "in another file"),
        ({"data": "text"}, "no array of real numbers"),
    ],
)
def test_hdf5_datasets_that_are_refused(tmp_path, options, message):
    with h5py.File(path := tmp_path / "net.h5", "w") as file:
        file.create_dataset("w", **options).attrs["need_grad"] = True
    with pytest.raises(nn.FileFormatError, match=message):
        nn.load_parameters(path)


def test_a_protobuf_shape_must_match_its_values(tmp_path):
    message = messages().NNablaProtoBuf()
    message.parameter.add(variable_name="w", data=[1]).shape.dim[:] = [2**40]
    (path := tmp_path / "net.protobuf").write_bytes(message.SerializeToString())
    with pytest.raises(nn.FileFormatError, match="but 1 values"):
        nn.load_parameters(path)


def test_protobuf_has_the_bytes_that_nnabla_writes_after_their_length(tmp_path):
    nn.load_parameters(FILES / "nnabla.parameters.h5")
    nn.save_parameters(path := tmp_path / "net.protobuf")
    theirs = (FILES / "nnabla.parameters.protobuf").read_bytes()
    assert path.read_bytes() == messages().Header(length=len(theirs)).SerializeToString() + theirs


def test_a_protobuf_that_is_cut_anywhere_is_refused():
    fill_scope()
    nn.save_parameters(file := io.BytesIO(), extension=".protobuf")
    for end in range(len(whole := file.getvalue())):
        with pytest.raises(nn.FileFormatError, match=r"cut off|is empty"):
            nn.load_parameters(io.BytesIO(whole[:end]), extension=".protobuf")


@pytest.mark.parametrize("value", [np.int64(2**24 + 1), np.int64(2**63 - 1), np.float64(-1e300)])
def test_protobuf_refuses_a_value_that_float32_cannot_hold(tmp_path, value):
    put("w", [0, value], dtype=value.dtype)
    with pytest.raises(ValueError, match=r"'w' has the value .* float32 cannot hold"):
        nn.save_parameters(tmp_path / "net.protobuf")


def test_protobuf_takes_small_integers_and_rounds_reals(tmp_path):
    put("count", [-(2**24), 3], dtype=np.int64)
    put("w", [0.1, np.inf], dtype=np.float64)
    nn.save_parameters(path := tmp_path / "net.protobuf")
    nn.clear_parameters()
    nn.load_parameters(path)
    assert [values for _, _, values, _ in contents()] == [[-(2**24), 3], [np.float32(0.1), np.inf]]


def test_protobuf_s_limit_counts_the_names_too(tmp_path, monkeypatch):
    monkeypatch.setattr("nnlayers.io.protobuf._MAX_BYTES", 100)
    put("w" * 100, [1])
    with pytest.raises(ValueError, match="past protobuf's limit"):
        nn.save_parameters(tmp_path / "net.protobuf")


def network():
    """That of files/write_with_nnabla.py, as a function that trains it, and its solver."""
    x = nn.Variable.from_numpy_array(np.sin(np.arange(12, dtype=np.float32)).reshape(4, 3))
    loss = F.mean(PF.affine(F.tanh(PF.affine(x, 4, name="b")), 2, name="a") ** 2)
    solver = S.Adam(0.01)
    solver.set_parameters(nn.get_parameters())
    step = nn.compile(loss, solver=solver)
    return lambda steps: [step() or float(loss.d) for _ in range(steps)], solver


@each_nnabla_format
def test_nnabla_s_files_resume_its_run(extension):
    nn.load_parameters(FILES / f"nnabla.parameters{extension}")
    assert contents()[0] == ("z/frozen", (2,), [1.5, -2], False)
    train, solver = network()
    solver.load_states(FILES / f"nnabla.solver{extension}")
    np.testing.assert_allclose(train(3), np.loadtxt(FILES / "nnabla.losses.txt"), rtol=1e-5)


@each_nnabla_format
def test_three_steps_saved_and_three_more_are_six_straight(tmp_path, extension):
    train, solver = network()
    train(3)
    nn.save_parameters(tmp_path / f"net{extension}")
    solver.save_states(tmp_path / f"solver{extension}")
    straight = train(3), contents()
    nn.clear_parameters()
    train, solver = network()
    nn.load_parameters(tmp_path / f"net{extension}")
    solver.load_states(tmp_path / f"solver{extension}")
    assert (train(3), contents()) == straight


def test_states_travel_in_a_message():
    train, solver = network()
    train(2)
    solver.set_states_to_protobuf(optimizer := messages().Optimizer())
    other = S.Adam()
    other.set_parameters(nn.get_parameters())
    other.set_states_from_protobuf(optimizer)
    sent, received = (s.get_states()["b/affine/W"] for s in (solver, other))
    assert received.t == 2 and received.pstate["var"].d.tolist() == sent.pstate["var"].d.tolist()


@each_nnabla_format
def test_states_that_do_not_fit_are_refused(extension):
    states, weights = (FILES / f"nnabla.{kind}{extension}" for kind in ("solver", "parameters"))
    _, solver = network()
    with pytest.raises(nn.FileFormatError, match="is it parameters"):
        solver.load_states(weights)
    with pytest.raises(nn.FileFormatError, match="is it a solver's state"):
        nn.load_parameters(states)
    other = S.Momentum()
    other.set_parameters(nn.get_parameters())
    with pytest.raises(ValueError, match=r"\['mean', 'var'\].*Momentum keeps \['m'\]"):
        other.load_states(states)
    solver.set_parameters({"b/affine/b": nn.Variable((9,))}, reset=False)
    with pytest.raises(ValueError, match=r"'b/affine/b' has shape \(4,\) there"):
        solver.load_states(states)
    assert {state.t for state in solver.get_states().values()} == {0}


@each_nnabla_format
@pytest.mark.parametrize(("end", "cause"), [(0, "is empty"), (20, "cut off"), (-3, "cut off")])
def test_states_that_are_cut_off_are_refused(tmp_path, extension, end, cause):
    path = tmp_path / f"solver{extension}"
    path.write_bytes((FILES / f"nnabla.solver{extension}").read_bytes()[:end])
    _, solver = network()
    with pytest.raises(nn.FileFormatError, match=f"solver{extension}.*{cause}"):
        solver.load_states(path)
    assert {state.t for state in solver.get_states().values()} == {0}


MEMORY_PROGRAM = """
import re, sys
import h5py, safetensors.numpy
import nnlayers as nn

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10

path, size, pieces = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
for i in range(pieces):
    nn.parameter.get_parameter_or_create(f"w{i}", (size // pieces // 4,)).d[...] = i + 1
before = peak()
nn.save_parameters(path)
saving = peak()
nn.load_parameters(path)
print((saving - before) / size, (peak() - before) / size)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("extension", [".safetensors", ".h5"])
@pytest.mark.parametrize(
    ("size", "pieces"),
    [(2**27, 1), *(pytest.param(10**9, n, marks=pytest.mark.slow) for n in (1, 50))],
)
def test_extra_memory(tmp_path, extension, size, pieces):
    path = tmp_path / f"big{extension}"
    command = [sys.executable, "-c", MEMORY_PROGRAM, path, str(size), str(pieces)]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    path.unlink()
    print(output)
    saving, loading = map(float, output.split())
    assert saving < 0.2 and loading < 1.2


def test_a_named_binary_format_outranks_a_text_suffix(tmp_path):
    path = tmp_path / "weights.nntxt"
    nn.save_parameters(path, {"w": nn.Variable.from_numpy_array(np.float32([3]))}, extension=".h5")
    assert path.read_bytes().startswith(b"\x89HDF")
    nn.load_parameters(path, extension=".h5")
    assert nn.get_parameters(grad_only=False)["w"].d == 3
