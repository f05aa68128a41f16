import struct
import subprocess
import sys

import imageio.v3 as iio
import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

import nnlayers as nn
from nnlayers import monitor as M


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "logs"


def test_a_series_writes_the_mean_of_each_interval(folder, capsys):
    series = M.MonitorSeries("a b", M.Monitor(folder), interval=3)
    for i in range(8):
        series.add(i, nn.Variable.from_numpy_array([i, 2.0 * i]) if i % 2 else 1.5 * i)
    assert (folder / "a-b.series.txt").read_text() == "2 1.5\n5 6\n"
    assert "iter=5 {a b}=6.0" in capsys.readouterr().out


def test_the_interval_can_change(folder):
    monitor = M.Monitor(folder)
    series, timer = M.MonitorSeries("a", monitor, 100), M.MonitorTimeElapsed("a", monitor, 100)
    series.interval = timer.interval = 2
    for i in range(4):
        series.add(i, i)
        timer.add(i)
    assert (folder / "a.series.txt").read_text() == "1 0.5\n3 2.5\n"
    assert np.loadtxt(folder / "a.timer.txt")[:, 0].tolist() == [1, 3]


def test_a_file_that_an_editor_saved_resumes(folder):
    monitor = M.Monitor(folder, resume_at=2)
    (folder / "a.series.txt").write_bytes("\ufeff0 5\r\n \r\n1 4\r\n2 3\r\n".encode())
    M.MonitorSeries("a", monitor)
    assert (folder / "a.series.txt").read_text() == "0 5\n1 4\n"


@pytest.mark.parametrize("line", ["1 0.5 1 0.5", "1 0,5", "1"])
def test_a_line_of_another_form_is_named_and_kept(folder, line):
    monitor, path = M.Monitor(folder, resume_at=9), folder / "a.series.txt"
    path.write_text(text := f"0 5\n{line}\n")
    for read in (lambda: M.plot_series(path), lambda: M.MonitorSeries("a", monitor)):
        with pytest.raises(
            nn.FileFormatError, match=r"a\.series\.txt, line 2: expected `index mean`"
        ):
            read()
    assert path.read_text() == text


def test_a_timer_goes_on_after_a_resume(folder):
    for start, stop in ((0, 9), (6, 12)):
        timer = M.MonitorTimeElapsed("time", M.Monitor(folder, resume_at=start), 3, verbose=False)
        for i in range(start, stop):
            timer.add(i)
    index, seconds, count, total = np.loadtxt(folder / "time.timer.txt").T
    assert index.tolist() == [2, 5, 8, 11] and set(count) == {3}
    np.testing.assert_allclose(total, seconds.cumsum())


@pytest.mark.parametrize(("resume_at", "kept"), [(0, ""), (2, "0 5\n1 4\n")])
def test_resuming_keeps_only_earlier_whole_lines(folder, resume_at, kept):
    monitor = M.Monitor(folder, resume_at=resume_at)
    (folder / "loss.series.txt").write_text("0 5\n1 4\n9 3\n1")
    M.MonitorSeries("loss", monitor, verbose=False).add(2, 7)
    assert (folder / "loss.series.txt").read_text() == kept + "2 7\n"


@pytest.mark.parametrize("name", ["../out", "a/b", "..\\out", "{tmp}/out"])
def test_a_name_stays_inside_the_folder(tmp_path, folder, name):
    name, monitor = name.format(tmp=tmp_path), M.Monitor(folder)
    M.MonitorSeries(name, monitor).add(0, 1)
    M.MonitorImageTile(name, monitor).add(0, np.ones((1, 1, 2, 2)))
    assert list(tmp_path.iterdir()) == [folder] and len(list(folder.iterdir())) == 2
    with pytest.raises(ValueError, match="more than dots"):
        M.MonitorImage("..", monitor)


def test_images(folder):
    images = np.arange(36.0).reshape(3, 1, 3, 4) - 6
    monitor = M.Monitor(folder)
    for each in (
        M.MonitorImage("each", monitor, 3, num_images=2),
        M.MonitorImageTile("all", monitor, 3),
    ):
        for i in range(4):
            each.add(i, images)
    names = ["000000-000.png", "000000-001.png", "000002-000.png", "000002-001.png"]
    assert sorted(path.name for path in (folder / "each").iterdir()) == names
    shown = (np.arange(12, 24) / 23 * 255).astype(int)
    pixels = (np.arange(36) / 35 * 255).astype(int).reshape(3, 3, 4)
    np.testing.assert_array_equal(iio.imread(folder / "each" / names[1]), shown.reshape(3, 4))
    tiles = iio.imread(folder / "all/000002.png")
    assert tiles.shape == (8, 10) and not tiles[4:, 5:].any()
    np.testing.assert_array_equal(tiles[4:7, :4], pixels[2])


@pytest.mark.parametrize(("channels", "colour"), [(2, [0, 51, 255]), (4, [0, 51, 102, 153])])
def test_colour_images(folder, channels, colour):
    image = np.arange(channels).reshape(-1, 1, 1) * np.ones((2, 3))
    M.MonitorImage("a", M.Monitor(folder), normalize_method=lambda x: x / 4.99).add(0, image)
    assert iio.imread(folder / "a/000000-000.png").tolist() == [[colour] * 3] * 2


def test_only_the_shown_images_are_normalized_and_bytes_are_kept(folder):
    images = np.uint8([10, 20, 250]).reshape(3, 1, 1, 1)
    M.MonitorImage("a", M.Monitor(folder), num_images=2).add(0, images)
    M.MonitorImage("b", M.Monitor(folder), normalize_method=lambda x: x).add(0, images)
    assert [iio.imread(folder / name / "000000-001.png").item() for name in "ab"] == [255, 20]


@pytest.mark.parametrize("channels", [1, 3])
def test_each_caption_goes_whole_under_its_own_image(tmp_path, channels):
    images = np.ones((4, channels, 2, 4)) * np.reshape([0, 1, 1, 1], (4, 1, 1, 1))
    M.save_tiles(tmp_path / "a.png", images, ["cat", "", "cat cat cat", "cat\ncat"])
    picture = np.atleast_3d(iio.imread(tmp_path / "a.png"))[..., -1].astype(int)
    tiles = [tile[:-1, :-1] for row in np.split(picture, 2) for tile in np.split(row, 2, axis=1)]
    assert [tile[:2].sum() for tile in tiles] == [0, 8 * 255, 8 * 255, 8 * 255]
    ink = np.array([tile[2:].sum() for tile in tiles])
    np.testing.assert_allclose(ink / ink[0], [1, 0, 3, 2], rtol=0.05)


def curve(folder, values, name="loss"):
    """The rows and columns of the line's pixels."""
    series = M.MonitorSeries(name, M.Monitor(folder), verbose=False)
    for i, value in enumerate(values):
        series.add(i, value)
    picture = iio.imread(series.plot())
    return np.nonzero(picture[..., 0] != picture[..., 2])


def test_a_falling_series_is_drawn_falling(folder):
    rows, columns = curve(folder, [3, 2, 1, 0])
    assert np.corrcoef(rows, columns)[0, 1] > 0.999 and np.ptp(columns) > 400


@pytest.mark.parametrize("values", [[], [np.nan], [5], [1, np.inf, -1e30], [1e-40, 1e308, -1e308]])
def test_odd_series_are_drawn(folder, values):
    assert bool(curve(folder, values)[0].size) == np.isfinite(values).any()


def test_a_name_is_drawn_as_plain_text(folder):
    assert curve(folder, [1, 2], name="$x^$")[0].size


def test_libraries_load_on_first_use_and_pyplot_never(folder):
    program = """if True:
        import sys, nnlayers, nnlayers.monitor as M
        names = {"matplotlib", "matplotlib.pyplot", "PIL", "google.protobuf"}
        print(sorted(names & sys.modules.keys()))
        M.MonitorSeries("loss", M.Monitor(sys.argv[1])).plot()
        print(sorted(names & sys.modules.keys()))
    """
    output = subprocess.check_output([sys.executable, "-c", program, folder], text=True)
    assert output.splitlines() == ["[]", "['PIL', 'matplotlib']"]


def test_plots_go_to_matplotlib(tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    from matplotlib import pyplot

    (tmp_path / "series").write_text("0 5\n1 4\n")
    (tmp_path / "timer").write_text("0 60 1 60\n1 120 1 180\n")
    M.plot_series(tmp_path / "series", {"label": "loss"})
    M.plot_time_elapsed(tmp_path / "timer", elapsed=True, unit="m")
    assert [line.get_ydata().tolist() for line in pyplot.gca().lines] == [[5, 4], [1, 3]]
    pyplot.close()


def test_tensorboard_events(folder):
    monitor = M.Monitor(folder, tensorboard=True)
    M.MonitorSeries("loss", monitor).add(3, 0.5)
    M.MonitorImage("digits", monitor).add(0, np.eye(2)[None])
    monitor.close()
    records, found = next(folder.glob("events.*")).read_bytes(), {}
    while records:
        (size,) = struct.unpack_from("<Q", records)
        event, records = Event.FromString(records[12 : 12 + size]), records[16 + size :]
        found |= {value.tag: (event.step, value) for value in event.summary.value}
    assert (found["loss"][0], found["loss"][1].simple_value) == (3, 0.5)
    assert found["digits"][1].image.width == 3


def test_names_that_are_spelled_alike_get_files_of_their_own(folder):
    for value, name in enumerate(["a b", "a/b"]):
        M.MonitorSeries(name, M.Monitor(folder), verbose=False).add(0, value)
    written = {path.name: path.read_text() for path in folder.iterdir()}
    assert written == {"a-b.series.txt": "0 0\n", "a-b-2.series.txt": "0 1\n"}


def test_a_rerun_sets_the_old_files_aside(folder):
    for run in range(3):
        monitor = M.Monitor(folder)
        M.MonitorSeries("loss", monitor, verbose=False).add(0, run)
        M.MonitorImageTile("seen", monitor, verbose=False).add(0, np.ones((1, 1, 2, 2)))
        (folder / "seen" / f"{run + 5:06d}.png").touch()
    for run, ending in enumerate([".1", ".2", ""]):
        assert (folder / f"loss.series.txt{ending}").read_text() == f"0 {run}\n"
        assert sorted(int(path.stem) for path in (folder / f"seen{ending}").iterdir()) == [
            0,
            run + 5,
        ]
