"""Building models from a recipe's `model` section."""

import pickle

import pytest
import torch
import torchvision
from torch import nn
from torch.nn.utils import prune

from xlatrain.data.sources.load import load_data
from xlatrain.errors import InputError
from xlatrain.models.building import build_model
from xlatrain.patterns import matching
from xlatrain.recipe.schema import Data, Model


def build(name, shape=(1, 8, 8), classes=10, **keys):
    return build_model(Model(name=name, **keys), shape, classes)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a model's weights where torchvision looks before it would download them."""

    def offline(*_, **__):
        raise OSError("no network")

    def save(name, **args):
        model = torchvision.models.get_model(name, **args)
        file = torchvision.models.get_model_weights(name).DEFAULT.url.rpartition("/")[2]
        (tmp_path / "hub/checkpoints").mkdir(parents=True)
        torch.save(model.state_dict(), tmp_path / "hub/checkpoints" / file)
        return model

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    return save


def test_the_default_mlp():
    model = build("mlp", (1, 28, 28))
    shapes = [weight.shape for weight in model.parameters() if weight.ndim == 2]
    assert shapes == [(256, 784), (128, 256), (10, 128)]


@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_the_small_nets_learn_digits(name):
    torch.manual_seed(0)
    splits = load_data(Data(name="digits"), 0)
    model = build_model(Model(name=name), splits.input_shape, splits.num_classes)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(5):
        for rows in torch.randperm(len(splits.train)).split(64):
            images, labels = splits.prepare(splits.train[rows], True)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
    images, labels = splits.prepare(splits.val.columns, False)
    assert (model.eval()(images).argmax(1) == labels).float().mean() > 0.95


def test_a_deep_cnn_on_small_odd_images():
    model = build("cnn", (3, 5, 11), args={"widths": [4] * 5}, num_classes=12)
    assert model(torch.zeros(2, 3, 5, 11)).shape == (2, 12)


def test_grey_images_leave_the_weights_loadable_by_torchvision():
    model = pickle.loads(pickle.dumps(build("shufflenet_v2_x0_5", (1, 28, 28))))
    assert model.training
    plain = torchvision.models.shufflenet_v2_x0_5(num_classes=10)
    plain.load_state_dict(model.state_dict(), strict=True)
    images = torch.rand(2, 1, 28, 28)
    torch.testing.assert_close(model(images), plain(images.repeat(1, 3, 1, 1)))


def test_googlenet_has_one_output_and_vit_follows_the_input():
    with torch.device("meta"):
        for name in ("googlenet", "vit_b_32"):
            assert build(name, (3, 64, 64))(torch.zeros(2, 3, 64, 64)).shape == (2, 10)


@pytest.mark.parametrize(
    ("name", "args", "head"),
    [("squeezenet1_1", {}, "classifier."), ("googlenet", {"init_weights": False}, "fc.")],
)
def test_pretrained_weights_get_a_new_head(publish, name, args, head):
    published = publish(name, **args).state_dict()
    model = build(name, (3, 64, 64), pretrained=True)
    for key, value in model.state_dict().items():
        assert len(value) == 10 if key.startswith(head) else torch.equal(value, published[key])
    assert model(torch.zeros(2, 3, 64, 64)).shape == (2, 10)


def test_pretrained_weights_that_cannot_be_fetched(publish):
    with pytest.raises(InputError, match="could not fetch"):
        build("squeezenet1_1", pretrained=True)


def test_an_instance_is_copied_with_its_ties():
    original = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3))
    original[1].weight = original[0].weight
    prune.l1_unstructured(original[2], "weight", 0.5)
    model = build(original, freeze=["1.weight"])
    assert model[1].weight is model[0].weight is not original[0].weight
    assert not model[0].weight.requires_grad and original[0].weight.requires_grad
    torch.testing.assert_close(model(torch.ones(3)), original(torch.ones(3)))


def test_a_callable_gets_num_classes_only_from_the_recipe():
    assert build("torch.nn:Linear", args={"in_features": 2, "out_features": 3}).out_features == 3
    assert build(lambda num_classes=2: nn.Linear(1, num_classes)).out_features == 2
    assert build(lambda num_classes: nn.Linear(1, num_classes), num_classes=7).out_features == 7


def test_lazy_layers_get_their_size_from_the_data():
    lazy = nn.Sequential(nn.Flatten(), nn.LazyLinear(5), nn.LazyBatchNorm1d())
    model = build(lazy)
    assert model[1].weight.shape == (5, 64)
    assert model[2].training and model[2].num_batches_tracked == 0
    assert lazy[1].has_uninitialized_params()


def test_patterns():
    names = ["layer1.conv.weight", "layer1.conv.bias", "layer10.weight", "head.bias"]
    assert matching(names, ["layer1"], "key") == names[:2]
    assert matching(names, ["head", "layer*"], "key") == names
    assert matching(names, ["*.bias"], "key") == names[1::2]
    with pytest.raises(InputError, match=r"key: 'haed' matches no.*'head'"):
        matching(names, ["haed"], "key")


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("resnet51", {}, "resnet50"),
        ("mlp", {"classes": None}, r"Set model\.num_classes"),
        ("mlp", {"shape": None}, r"Set model\.args\.in_features"),
        ("mlp", {"args": {"in_features": 784}}, r"784.*\(1, 8, 8\)"),
        ("mlp", {"args": {"hiden": [3]}}, "no 'hiden'.*hidden"),
        ("mlp", {"args": {"hidden": [0]}}, r"args\.hidden"),
        ("cnn", {"args": {"dropout": 2}}, r"args\.dropout"),
        ("cnn", {"shape": (64,)}, "takes images"),
        ("cnn", {"pretrained": True}, "init_from"),
        ("resnet18", {"num_classes": 5}, "is 5, but the data has 10"),
        ("resnet18", {"args": {"depth": 3}}, "depth"),
        ("resnet18", {"shape": (4, 8, 8)}, "grey or RGB"),
        ("squeezenet1_1", {}, r"data\.image_size"),
        (nn.LazyLinear(3), {"shape": None}, "lazy"),
        (lambda: 3, {}, "not int"),
    ],
)
def test_refusals(name, keys, message):
    with pytest.raises(InputError, match=message):
        build(name, **keys)


def test_a_users_model_gets_the_classes_that_it_requires_and_wrong_arguments_are_named():
    def head(num_classes, width=4):
        return nn.Linear(width, num_classes)

    assert build(head, classes=7, args={"width": 5}).weight.shape == (7, 5)
    with pytest.raises(InputError, match=r"head\(num_classes, width=4\).*'widht'"):
        build(head, args={"widht": 5})
