"""Labels from a CSV, as spreadsheets save it."""

from pathlib import Path

import pytest
import torch
from PIL import Image

from xlatrain import InputError
from xlatrain.data.sources.load import load_data
from xlatrain.recipe.loading import make_recipe

SHADES = {"007.png": 10, "020.PNG": 20, "300.png": 30}
CLEAN = "id,label\n007,cat\n020,dog\n300,cat\n"


@pytest.fixture(autouse=True)
def _images(_in_scratch_folder):
    for folder in ("train", "test"):
        Path("input", folder).mkdir(parents=True)
        for name, shade in SHADES.items():
            Image.new("L", (4, 4), shade + (folder == "test")).save(f"input/{folder}/{name}")


def read(table, loss="cross_entropy", notice=print, **keys):
    """The classes, and each image's label by its shade."""
    Path("train.csv").write_bytes(table if isinstance(table, bytes) else table.encode())
    data = {"name": "image_folder", "root": "input", "labels": "train.csv"} | keys
    recipe = make_recipe(model="mlp", data=data, loss=loss)
    splits = load_data(recipe.data, 0, notice=notice, label_type=recipe.label_type())
    examples = (splits.train[row] for row in range(len(splits.train)))
    return splits.classes, {int(x.max()): torch.as_tensor(y).tolist() for x, y in examples}


@pytest.mark.parametrize(
    "table",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "\nid,label,,\n007,cat,,\n,,,\n\n020 , dog,,\n300,cat,,\n,,,",
        "id,label\n300,cat\n7,cat\n20,dog\n",
        "id,label\n7.0,cat\n20.0,dog\n300.0,cat\n",
        'id,label\n"007.png",cat\n020.png,dog\ntrain\\300.jpg,"cat"\n',
        ",id,label,source\n0,007,cat,a\n1,020,dog,b\n2,300,cat,c\n",
        "label,id\ncat,007\ndog,020\ncat,300\n",
        "sep=;\n" + CLEAN.replace(",", ";"),
    ],
)
def test_a_table_as_people_save_it_gives_the_same_labels(table):
    assert read(table) == (["cat", "dog"], {10: 0, 20: 1, 30: 0})


def test_fields_name_the_columns_and_numbered_classes_keep_their_order():
    table = "Grade,site,Image\n10,a,007\n9.0,b,020\n-1,c,300\n"
    assert read(table, fields=["image", "grade"]) == (["-1", "9", "10"], {10: 2, 20: 1, 30: 0})


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize(
    ("table", "keys"),
    [
        ("id,tags\n007,a b\n020,\n300,b\n", {}),
        ("id,tags\n007,b| a\n020,\n300,b\n", {"transform": lambda image: image}),
        ("id,tags\n007,\"['a', 'b']\"\n020,[]\n300,['b']\n", {}),
        ("id,a,b\n007,1,TRUE\n020,0,0.0\n300,0,1\n", {"fields": ["id", "a", "b"]}),
    ],
)
def test_several_classes(table, keys, cache):
    found = read(table, "bce_with_logits", cache=cache, **keys)
    assert found == (["a", "b"], {10: [1, 1], 20: [0, 0], 30: [0, 1]})


@pytest.mark.parametrize(
    "table", ["id,age\n007,1.125\n020,-0.5\n300,3e2\n", "id;age\n007;1,125\n020;-0,5\n300;300\n"]
)
def test_a_number(table):
    assert read(table, "mse") == (["age"], {10: [1.125], 20: [-0.5], 30: [300]})


@pytest.mark.parametrize(
    ("table", "loss", "message"),
    [
        (CLEAN + "8,cat\n9,cat\n", None, r"2 id.* no image .*'8' \(line 5\), '9' \(line 6\)"),
        (CLEAN + "7.png,dog\n", None, r"repeated: '7.png' \(lines 2 and 5\)"),
        (CLEAN + ",dog\n", None, "line 5: the id is empty"),
        (CLEAN.replace("dog", ""), None, "line 3: the label is ''"),
        (CLEAN.partition("\n")[2], None, "has no header"),
        ("id,age\n007,1.5\n020,2\n", None, "set loss: mse"),
        ("id;age\n007;1,125\n020;2\n", "mse", "line 2: 'age' must be a plain number"),
        ("id,age\n007,1\n020,nan\n", "mse", "line 3: 'age' must be a plain number"),
        ("id,a,b\n007,1,0\n020,0,1\n", "bce_with_logits", "Set data.fields"),
        ("id,a,b\n007,1,0\n020,0,1\n300,0,0", None, "Set data.fields"),
    ],
)
def test_a_fault_in_the_table_is_named(table, loss, message):
    with pytest.raises(InputError, match=message):
        read(table, loss)


def test_a_list_that_ends_with_class_0_is_no_decimal_number():
    found = read('id,tags\n007,"2,0"\n020,1.0\n300,"0,1"\n', "bce_with_logits")
    assert found == (["0", "1", "2"], {10: [1, 0, 1], 20: [0, 1, 0], 30: [1, 1, 0]})


def test_labels_that_are_nearly_the_same_or_are_no_class_are_refused():
    with pytest.raises(InputError, match=r"'Cat\.' and 'cat' would be two classes"):
        read(CLEAN.replace("300,cat", "300,Cat."))
    with pytest.raises(InputError, match="'#DIV/0!' would be a class of its own"):
        read("id,label\n007,1\n020,#DIV/0!\n300,2\n")


@pytest.mark.parametrize("title", ["Pets\n", "Pets,\n,\n", "Pets, March\n\n", "# From: a; b\n"])
def test_a_title_above_the_header_changes_nothing(title):
    assert read(title + CLEAN) == read(CLEAN)


def test_an_id_never_takes_the_image_of_another_folder():
    for name, shade in (("a", 40), ("b", 50)):
        Path("input/train", name).mkdir()
        Image.new("L", (4, 4), shade).save(f"input/train/{name}/{name}.png")
        Image.new("L", (4, 4), shade + 1).save(f"input/train/{name}/x.png")
    notices = []
    assert read("id,label\na/x,p\ntrain/b/x,q\n", notice=notices.append)[1] == {41: 0, 51: 1}
    assert "5 image(s)" in notices[0]
    for given, message in (("x", "could be a/x.png or b/x.png"), ("b/a", "no image")):
        with pytest.raises(InputError, match=message):
            read(f"{CLEAN}{given},cat\n")
