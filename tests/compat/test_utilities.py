import csv
import http.server
import io
import struct
import threading
import zlib
from pathlib import Path

import numpy as np
import pytest
from nnabla.utils import image_utils
from nnabla.utils.data_source_loader import download, get_data_home, load_image, load_npy
from nnabla.utils.image_utils import imread, imresize, imsave
from nnabla.utils.profiler import GraphProfiler, GraphProfilerCsvWriter
from numpy.testing import assert_array_equal
from PIL import Image
from PIL.PngImagePlugin import putchunk

import nnlayers as nn
import nnlayers.functions as F
import nnlayers.parametric_functions as PF
import nnlayers.solvers as S

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


@pytest.mark.parametrize("image", [PIXELS, PIXELS / 255, PIXELS.astype(np.uint16) * 257])
def test_a_picture_comes_back(image, tmp_path):
    imsave(tmp_path / "a.PNG", image.transpose(2, 0, 1), channel_first=True)
    assert_array_equal(imread(tmp_path / "a.PNG"), PIXELS)


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"grayscale": True}, (4, 6)),
        ({"size": (3, 2), "channel_first": True}, (3, 2, 3)),
        ({"num_channels": 4}, (4, 6, 4)),
    ],
)
def test_reading_options(options, shape):
    file = io.BytesIO()
    imsave(file, PIXELS)
    file.seek(0)
    assert imread(file, **options).shape == shape


def test_grey_pictures(tmp_path):
    path, deep = tmp_path / "a.png", PIXELS[..., :1].astype(np.uint16) * 200
    imsave(path, deep, as_uint16=True)
    assert_array_equal(imread(path, as_uint16=True), deep[..., 0])
    imsave(path, PIXELS[..., 0])
    assert imread(path, num_channels=3).shape == (4, 6, 3)
    assert_array_equal(load_image(path), PIXELS[None, ..., 0])
    assert load_image(path, (3, 2, 3), normalize=True).max() <= 1


def test_16_bit_grey_read_as_colour_keeps_its_levels(tmp_path):
    imsave(path := tmp_path / "a.png", np.uint16([[300]]), as_uint16=True)
    assert imread(path, num_channels=4).tolist() == [[[300, 300, 300, 65535]]]


def test_levels_that_would_be_lost_are_refused(tmp_path):
    Image.fromarray(np.int32([[70_000]])).save(tmp_path / "a.tif")
    with pytest.raises(nn.FileFormatError, match="outside 0 to 65535"):
        imread(tmp_path / "a.tif")
    with (tmp_path / "a.png").open("wb") as file:  # Pillow does not write 16-bit colour.
        file.write(b"\x89PNG\r\n\x1a\n")
        putchunk(file, b"IHDR", struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0))
        putchunk(file, b"IDAT", zlib.compress(bytes(range(7))))
        putchunk(file, b"IEND")
    assert imread(tmp_path / "a.png").tolist() == [[[1, 3, 5]]]
    with pytest.raises(nn.FileFormatError, match="only 8 bits"):
        imread(tmp_path / "a.png", as_uint16=True)


def test_rescaling_pixels():
    rescale, stretch = image_utils.rescale_pixel_intensity, image_utils.minmax_auto_scale
    assert rescale(np.array([-50.0, 100, 300]), 0, 200, 0, 1).tolist() == [-0.25, 0.5, 1.5]
    assert rescale(np.array([-1, 0.5, 2]), 0, 1, output_type=np.uint8).tolist() == [0, 127, 255]
    assert stretch(np.int8([-128, -43, 127]), as_uint16=True).tolist() == [0, 21845, 65535]
    assert [stretch(np.full(1, level), False).item() for level in (0, 0.5)] == [0, 255]


def test_the_one_backend(tmp_path):
    from nnabla.utils.image_utils.backend_manager import backend_manager

    image_utils.set_backend("cv2")
    assert image_utils.get_available_backends() == [image_utils.backend_manager.get_backend()]
    backend_manager.get_best_backend(path := tmp_path / "a.png", "save").imsave(path, PIXELS)
    assert_array_equal(backend_manager.get_backend_from_name("PilBackend").imread(path), PIXELS)


def test_resizing():
    ramp = np.array([[0, 60, 120, 180]], np.uint8)
    assert_array_equal(imresize(ramp, (8, 1)), [[0, 15, 45, 75, 105, 135, 165, 180]])
    resized = imresize(np.stack([ramp / 60] * 5), (8, 2), "nearest", channel_first=True)
    assert resized.dtype == np.float32
    assert_array_equal(resized, np.broadcast_to(np.repeat([0, 1, 2, 3], 2), (5, 2, 8)))


def test_bad_pictures(tmp_path):
    path = tmp_path / "a.png"
    imsave(path, PIXELS)
    with pytest.raises(ValueError, match="between 0 and 1"):
        imsave(path, PIXELS * 1.0)
    assert_array_equal(imread(path), PIXELS)
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(nn.FileFormatError, match=r"a\.png is cut off"):
        imread(path)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The address of a server of our own, and the paths that it has been asked for."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.send_header("Content-Length", "9" if "cut" in self.path else "4")
            self.end_headers()
            self.wfile.write(b"data")

    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{running.server_port}", asked
        running.shutdown()


def test_a_download_is_kept(server, tmp_path):
    address, asked = server
    for _ in range(2):
        with download(f"{address}/sets/a.bin?version=1") as file:
            assert file.read() == b"data"
    assert len(asked) == 1
    assert list(Path(get_data_home()).iterdir()) == [tmp_path / "nnabla_data" / "a.bin"]
    assert download(f"{address}/a.bin", open_file=False, allow_overwrite=True) is None
    assert len(asked) == 2


def test_a_failed_download_leaves_nothing(server):
    address, _ = server
    with pytest.raises(OSError, match=r"cut\.bin"):
        download(f"{address}/cut.bin")
    with pytest.raises(ValueError, match="no file name"):
        download(f"{address}/..")
    assert not list(Path(get_data_home()).iterdir())


def test_the_profiler_lists_each_node():
    a, b = F.split(PF.affine(nn.Variable((2, 3)), 2, name="head"))
    solver = S.Sgd()
    solver.set_parameters(nn.get_parameters())
    profiler = GraphProfiler(F.mean(a * b), 0, "numpy", solver=solver, n_run=2, time_scale="u")
    profiler.run()
    text = io.StringIO()
    GraphProfilerCsvWriter(profiler, text).write()
    rows = list(csv.reader(text.getvalue().splitlines()))
    assert rows[7][:4] == ["head/affine", "Affine", "[(2, 3), (3, 2), (2,)]", "base_axis: 1"]
    assert [row[1] for row in rows[8:11]] == ["Split", "Mul2", "Mean"]
    assert rows[-1][0] == "training_n_run"
    assert float(profiler.get_result()["backward"][0].mean_time) > 0


def test_a_palette_gives_colours_or_labels(tmp_path):
    picture = Image.new("P", (2, 1), 1)
    picture.putpalette([0, 0, 0, 10, 20, 30])
    picture.save(path := tmp_path / "labels.png")
    assert imread(path).tolist() == [[[10, 20, 30]] * 2]
    assert imread(path, return_palette_indices=True).tolist() == [[1, 1]]


def test_load_npy(tmp_path):
    np.save(tmp_path / "a.npy", [1, 2])
    assert load_npy(tmp_path / "a.npy").tolist() == [1, 2]
