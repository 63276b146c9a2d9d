"""Recipe files as people save them, and the messages for those that are wrong."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from xlatrain.errors import InputError
from xlatrain.recipe.loading import load_recipe, make_recipe
from xlatrain.recipe.writing import to_plain, to_yaml

BASE = "model: mlp\ndata: digits\n"
CLEAN = "# café\nmodel: mlp\ndata:\n  name: digits\n  root: données\nepochs: 3\n"
quick = settings(derandomize=True, max_examples=100, deadline=None, database=None)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipes") / "r.yaml"

    def load(content, *overrides):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_recipe(path, overrides)

    return load


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n", " \t\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_encodings_and_line_ends(load, encoding, newline):
    recipe = load(CLEAN.replace("\n", newline).encode(encoding))
    assert (recipe.data.root, recipe.epochs) == ("données", 3)


def test_a_legacy_encoding_is_harmless_in_a_comment_and_refused_in_a_value(load):
    assert load(f"# café\n{BASE}".encode("cp1252")).data.name == "digits"
    with pytest.raises(InputError, match=r"line 5: .*UTF-8"):
        load(CLEAN.encode("cp1252"))


def test_text_pasted_from_a_web_page(load):
    assert load(CLEAN.replace(" ", "\xa0")) == load(CLEAN)
    assert load(f"```yaml\n{CLEAN}```\n") == load(CLEAN)


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        *[("epochs", text, 10) for text in ["'10'", "010", "1e1", "10.0", "+10", "1_0"]],
        ("epochs", "08", 8),
        ("max_steps", "1.0e3", 1000),
        ("num_epochs", "7", 7),
        ("seed", "0x10", 16),
        *[("timeout", text, 0.001) for text in ["1e-3", '"1e-3"', "1E-3", ".001", "1.e-3"]],
        *[("timeout", text, None) for text in ["None", "null", "~", "'None'", "off"]],
        *[("profile", text, True) for text in ["yes", "On", "TRUE", "'true'", "1"]],
        *[("capture", text, False) for text in ["no", "off", "False"]],
        ("cores", "Auto", "auto"),
        ("cores", '"8"', 8),
        ("num_workers", "0", 0),
        ("device", "TPU", "tpu"),
        ("precision", "bfloat16", "bf16"),
        *[("output_dir", t, t) for t in ["007", "1e3", "no", "2024-01-02", "1:30", "gs://b/run"]],
        ("output_dir", "(old)", "(old)"),
    ],
)
def test_a_value_means_the_same_in_a_file_and_in_an_override(load, key, text, expected):
    for recipe in load(f"{BASE}{key}: {text}"), load(BASE, f"{key}={text}"):
        value = getattr(recipe, key.removeprefix("num_") if key == "num_epochs" else key)
        assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1e-3", 0.001),
        ("'1e-3'", "1e-3"),
        ("!!str 5", "5"),
        ("!!float 5", 5.0),
        ("010", 10),
        ("10_000", 10000),
        ("off", False),
        ("None", None),
        ("none", "none"),
        ("2024-01-02", "2024-01-02"),
        ("(3, (1e-1, 'a'), ())", (3, (0.1, "a"), ())),
        ("(3,)", (3,)),
        ("{0: 2, no: [yes]}", {0: 2, "no": [True]}),
    ],
)
def test_args_are_typed_by_their_spelling(load, text, expected):
    in_flow = load(f"data: digits\nmodel: {{name: 'm:f', args: {{x: {text}}}}}")
    in_block = load(f"data: digits\nmodel:\n  name: m:f\n  args:\n    x: {text} # why")
    assert repr(in_flow.model.args) == repr(in_block.model.args) == repr({"x": expected})
    if not text.startswith("!!"):
        assert repr(load(BASE, f"model.args.x={text}").model.args["x"]) == repr(expected)


def test_tuples_anchors_and_document_markers(load):
    recipe = load(
        f"---\n{BASE}optimizer: {{betas: (0.5, 0.9), groups: [&g {{match: a, lr: 1}},\n"
        "  {<<: *g, match: b}]}\neval:\n---\n"
    )
    assert recipe.optimizer.betas == (0.5, 0.9)
    assert [(g.match, g.lr) for g in recipe.optimizer.groups] == [(["a"], 1), (["b"], 1)]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30))
WRONG = {
    "": "line 1: the recipe is empty",
    "# nothing\n": "line 1: the recipe is empty",
    "- model": "line 1: this is not a list of 'key: value'",
    "model: mlp": r"r\.yaml: data: this key is required",
    "modle: mlp\ndata: digits": r"line 1: modle: .* Did you mean 'model'\?$",
    "model: resnet5\ndata: digits": r"line 1: model\.name: .* Did you mean 'resnet50'",
    "model: nets.Net\ndata: digits": "Did you mean 'nets:Net'",
    "model: nets.py:Net\ndata: digits": "line 1: .*module:attribute",
    "model: [mlp]\ndata: digits": "line 1: .*expected one name",
    "model: mlp\ndata: [digits]": "line 2: .*expected one name",
    "model: {name: mlp, hidden: 3}\ndata: digits": r"go under model\.args",
    BASE + "optimizer:\n  lr: 1\n  momentun: 1": "line 5: .*Did you mean 'momentum'",
    BASE + "optimizer:\n  groups:\n  - {match: a, lr: 1}\n  - {match: b, lr: x}": "line 6: ",
    BASE + "learning_rate: 1": r"line 3: .*Did you mean 'optimizer\.lr'",
    BASE + "device: tpv": "line 3: device: .*Did you mean 'tpu'",
    BASE + "epochs: 1\nepochs: 2": "line 4: 'epochs' is repeated from line 3",
    BASE + "epochs: 1\nnum_epochs: 2": "line 4: .*not both",
    BASE + "eval:\n\tmode: max": "line 4: .*tab",
    BASE + "eval: {mode: max\n": "line 3: ",
    BASE + "  epochs: 3": "line 3: .*indentation",
    BASE + "schedule: {warmup_steps: 1,000}": "line 3: '000' has no value",
    BASE + "optimizer: {lr:0.1}": "line 3: 'lr:0.1' has no value",
    BASE + "optimizer: {rowwise: [*.weight]}": "line 3: .*Quote",
    BASE + "output_dir: \u201cruns\u201d": "line 3: .*curly quotes",
    BASE + "output_dir: a\x00": "line 3: .*not text",
    BASE + "seed: !!python/name:math.pi ''": "line 3: the tag .* builds nothing",
    BASE + "---\nepochs: 2": "line 4: a second document",
    BASE + "a: &a [*a]": "20,000 values, 32 deep",
    BASE + "a: &a {<<: *a}": "20,000 values, 32 deep",
    BASE + "a: " + "[" * 2000: "20,000 values, 32 deep",
    BOMB: "20,000 values, 32 deep",
    "#" * 300_000: "too large",
}


@pytest.mark.parametrize(("text", "message"), WRONG.items(), ids=range(len(WRONG)))
def test_a_mistake_is_named_with_its_line(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


def test_a_missing_file_or_a_folder(tmp_path):
    for path in tmp_path / "absent.yaml", tmp_path:
        with pytest.raises(InputError, match="Cannot read the recipe"):
            load_recipe(path)


PIECES = [*"()[]{},:-?!&*#|>'\"\n\t .=01", ": ", "\n  ", "<<", "null", "mlp", "name", "args"]
PIECES += ["model", "data", "loss", "optimizer", "swa", "callbacks", "normalize", "epochs"]
soup = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)


@quick
@given(soup, soup, soup)
def test_any_text_is_a_recipe_or_an_input_error(load, text, key, value):
    for arguments in [BASE + text], [BASE, f"{key}={value}"], [BASE, f"optimizer.{key}={value}"]:
        try:
            recipe = load(*arguments)
        except InputError as error:
            assert "line " in str(error) or "override " in str(error)
        else:
            assert load(to_yaml(recipe)) == recipe


texts = st.text() | st.sampled_from(["1e3", "010", "None", "no", "(1, 2)", "<<", "a: b", "1_0"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(texts | st.integers(), inner, max_size=3)
    ),
    max_leaves=8,
)


@quick
@given(st.dictionaries(texts, values, max_size=3))
def test_yaml_round_trips_exactly(load, args):
    model = {"name": "nets:Net", "args": args}
    recipe = make_recipe(model=model, data="mnist", optimizer={"betas": (0.1, 1e-8), "ema": True})
    again = load(to_yaml(recipe))
    assert repr(again.model.args) == repr(args)
    assert repr(to_plain(again) | {"import_paths": []}) == repr(to_plain(recipe))


@pytest.mark.cold
def test_loading_imports_no_torch(tmp_path):
    (tmp_path / "r.yaml").write_text("model: ResNet50\ndata: CIFAR10")
    code = (
        "import sys; from xlatrain.recipe.loading import load_recipe;"
        "print(load_recipe('r.yaml').model.name, 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert output.split() == ["resnet50", "False"]
