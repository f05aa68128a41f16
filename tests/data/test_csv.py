import numpy as np
import pytest
from PIL import Image

import nnlayers as nn
from nnlayers.data import data_iterator_csv_dataset

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CLEAN = "x__0,x__1,#note,y:label;cat;dog\n0.5,-2,first,1\n1.25,3e2,second,0\n"


def read(folder, text, **options):
    (folder / "set.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    iterator = data_iterator_csv_dataset(folder / "set.csv", 2, **options)
    assert iterator.size == 2
    return {name: a.tolist() for name, a in zip(iterator.variables, iterator.next(), strict=True)}


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(";cat;dog", "").replace(",", ";"),
        CLEAN.replace(";cat;dog", "").replace(",", ";").replace(".", ","),
        "sep=|\n" + CLEAN.replace(",", "|"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\n\n,,,\n"),
        CLEAN.replace("\n", ",,\n"),
        "," + CLEAN.replace("\n", "\n,"),
        "Measurements of 2024\n\n" + CLEAN,
        "2024\n" + CLEAN,
        "Exported from train.csv\n" + CLEAN,
        "Report,,,\n2024,,,\n" + CLEAN,
        "Version;1.2\nx__0;x__1;y\n0,5;-2;1\n1,25;300;0\n",
        "#id;x__0;x__1;y\n1.1;0,5;-2;1\n1.2;1,25;300;0\n",
        "# note,x__0,x__1,y\nfirst,0.5,-2,1\n2,1.25,300,0\n",
        "Cats, dogs, mice, and more, 2024\n" + CLEAN,
        "#a,x__0,x__1,y,#b,#c\nfirst,0.5,-2,1,odd\nsecond,1.25,300,0\n",
        "Measurements,,,\nYear,2024,,\n" + CLEAN,
        'y,x__1,x__0,#note\n1,-2,"0,5","a\nb"\n0,300,"1,25",',
    ],
)
def test_a_file_as_spreadsheets_save_it(tmp_path, text):
    assert read(tmp_path, text) == {"x": [[0.5, -2], [1.25, 300]], "y": [[1], [0]]}


def test_a_single_column(tmp_path):
    for text in ("x\n1.5\n2\n", "My data\nx\n1,5\n2\n", "Source: a lab\nx\n1.5\n2\n"):
        assert read(tmp_path, text) == {"x": [[1.5], [2]]}


@pytest.mark.parametrize("title", ["", "Weights, in kg\n\n"])
def test_a_single_column_of_decimal_commas(tmp_path, title):
    assert read(tmp_path, title + "x\n0,5\n1,5\n", decimal=",") == {"x": [[0.5], [1.5]]}


def test_commas_still_separate_under_a_header_that_has_them(tmp_path):
    assert read(tmp_path, "x,y\n0,5\n1,5\n", decimal=",") == {"x": [[0], [1]], "y": [[5], [5]]}


@pytest.mark.parametrize(
    ("text", "decimal"), [("0,5\n1,5\n", ","), ("Version;1.2\n0,5;0;0\n1,5;0;0\n", None)]
)
def test_decimal_commas_in_a_file_that_a_cell_names(tmp_path, text, decimal):
    (tmp_path / "m.csv").write_text(text)
    matrix, _ = read(tmp_path, "x\nm.csv\nm.csv\n", decimal=decimal)["x"]
    assert [row[0] for row in matrix] == [0.5, 1.5]


def test_the_column_that_savetxt_makes_a_comment_is_named(tmp_path):
    np.savetxt(tmp_path / "saved.csv", [[1, 2, 3], [4, 5, 6]], delimiter=",", header="a,b,y")
    with pytest.raises(nn.FileFormatError, match=r"line 1: the column '# a' may be.*savetxt"):
        read(tmp_path, (tmp_path / "saved.csv").read_text())


def test_ambiguous_numbers_need_the_decimal_mark(tmp_path):
    text = "x;y\n1,234;1\n2,000;0\n"
    with pytest.raises(nn.FileFormatError, match=r"line 2: '1,234' may be.*decimal="):
        read(tmp_path, text)
    assert read(tmp_path, text, decimal=",")["x"][1] == [2]


def test_large_integers_stay_exact(tmp_path):
    assert read(tmp_path, "x\n16777217\n1\n") == {"x": [[16_777_217], [1]]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("x,y\n", "no row of numbers"),
        ("1,2\n3,4\n", "line 1: a header"),
        ("x,y\n1,2\n3\n", "line 3: 'y' has no value"),
        ("x,y\n1,2\n3,4,5\n", "line 3: 3 cells, but 2 headings"),
        ("x,y\n1,2\n3,cat\n", "line 3: 'cat' is not a number"),
        ("x,y\ndog,cat\n3,4\n", "line 2: 'dog' is not a number"),
        ("Sales, north\nx,y\n3,4\n", "line 2: .* this or line 1 may be the header"),
        ("x,y\nindoors\n3,4\n", "line 2: .* this or line 1 may be the header"),
        ("x;y\n1.5;2\n3,5;4\n", "line 3: '3,5' is not a number with the decimal mark '.'"),
        ("#date;x\n12.03;1.500\n13.03;2.250", "line 2: '1.500' may be a fraction or thousands"),
        ("x:my label\nNA\n1\n2\n", "line 2: this may be the header or a sample.*'NA'"),
        ("x:my label\nlost\n1\n2\n", "line 2: this may be the header or a sample.*'lost'"),
        ("my x\n-\n1\n2\n", "line 2: this may be the header or a sample.*'-'"),
        ("x\n0,5\n1,5\n", "line 2: .*if '0,5' is one number, pass decimal=','"),
        ("x,y\n1,2\na,b,c\n3,4,5\n", "line 3: 3 cells, but 2 headings"),
        ("x,x\n1,2\n", "'x' appears twice"),
        ("x__1,x__2\n1,2\n", "count from x__0"),
        (",y\n1,2\n", "column 1 has no name"),
        ('x,y\n1,"2', "cut off"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, text, message):
    with pytest.raises(nn.FileFormatError, match=f"set.csv.*{message}"):
        read(tmp_path, text)


@pytest.mark.parametrize(("normalize", "white"), [(True, 1), (False, 255)])
@pytest.mark.parametrize("palette", [False, True])
def test_cells_that_name_files(tmp_path, normalize, white, palette):
    (tmp_path / "in").mkdir()
    green = Image.fromarray(np.array([[[0, 255, 0]] * 2], np.uint8))
    (green.quantize() if palette else green).save(tmp_path / "in/a.PNG")
    np.save(tmp_path / "b.npy", [7])
    (tmp_path / "c.csv").write_text("Weights\n1,2\n3,4\n")
    text = "a:image,b,c\nin/a.PNG,b.npy,c.csv\nin\\a.PNG,./b.npy,c.csv"
    image = [[[0, 0]], [[white, white]], [[0, 0]]]
    expected = {"a": [image] * 2, "b": [[7]] * 2, "c": [[[1, 2], [3, 4]]] * 2}
    assert read(tmp_path, text, normalize=normalize) == expected


def test_a_one_bit_image_is_normalized_to_floats(tmp_path):
    Image.fromarray(np.array([[False, True]])).save(tmp_path / "a.png")
    (tmp_path / "set.csv").write_text("x\na.png\n")
    (images,) = data_iterator_csv_dataset(tmp_path / "set.csv", 1, normalize=True).next()
    np.testing.assert_array_equal(images, np.float32([[[[0, 1]]]]), strict=True)
