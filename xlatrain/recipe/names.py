"""The built-in names, and the other ways that people spell them."""

import re
from collections.abc import Sequence

# Listed here because importing torchvision to ask takes seconds.
_TORCHVISION = """
    alexnet convnext_base convnext_large convnext_small convnext_tiny densenet121 densenet161
    densenet169 densenet201 efficientnet_b0 efficientnet_b1 efficientnet_b2 efficientnet_b3
    efficientnet_b4 efficientnet_b5 efficientnet_b6 efficientnet_b7 efficientnet_v2_l
    efficientnet_v2_m efficientnet_v2_s googlenet inception_v3 maxvit_t mnasnet0_5 mnasnet0_75
    mnasnet1_0 mnasnet1_3 mobilenet_v2 mobilenet_v3_large mobilenet_v3_small regnet_x_16gf
    regnet_x_1_6gf regnet_x_32gf regnet_x_3_2gf regnet_x_400mf regnet_x_800mf regnet_x_8gf
    regnet_y_128gf regnet_y_16gf regnet_y_1_6gf regnet_y_32gf regnet_y_3_2gf regnet_y_400mf
    regnet_y_800mf regnet_y_8gf resnet101 resnet152 resnet18 resnet34 resnet50 resnext101_32x8d
    resnext101_64x4d resnext50_32x4d shufflenet_v2_x0_5 shufflenet_v2_x1_0 shufflenet_v2_x1_5
    shufflenet_v2_x2_0 squeezenet1_0 squeezenet1_1 swin_b swin_s swin_t swin_v2_b swin_v2_s
    swin_v2_t vgg11 vgg11_bn vgg13 vgg13_bn vgg16 vgg16_bn vgg19 vgg19_bn vit_b_16 vit_b_32
    vit_h_14 vit_l_16 vit_l_32 wide_resnet101_2 wide_resnet50_2
"""
TORCHVISION_MODELS = tuple(_TORCHVISION.split())
HF_MODELS = ("hf_seq2seq", "hf_causal_lm", "hf_classifier", "hf_masked_lm", "hf_token_classifier")
MODELS = ("mlp", "cnn", *TORCHVISION_MODELS, *HF_MODELS)
WITH_TEST_SPLIT = ("mnist", "fashion_mnist", "cifar10", "cifar100")
IMAGES = ("digits", *WITH_TEST_SPLIT, "image_folder", "webdataset")
TIMM_PREFIX = "timm/"
DATA = (*IMAGES, "text")
LOSSES = ("cross_entropy", "nll", "mse", "l1", "huber", "bce_with_logits")
OPTIMIZERS = ("sgd", "adam", "adamw", "rmsprop", "adafactor")
SCHEDULES = ("constant", "cosine", "linear", "step", "one_cycle", "plateau")
# These score generated answers.
TEXT_METRICS = ("exact_match", "rouge", "bleu", "wer")
METRICS = (
    *("accuracy", "balanced_accuracy", "top5", "precision", "recall", "f1", "kappa", "qwk"),
    *("auc", "average_precision", "dice", "iou", "rmse", "mae", "r2"),
    *TEXT_METRICS,
)


def is_timm(name: object) -> bool:
    return isinstance(name, str) and name.startswith(TIMM_PREFIX)


def canonical(name: str, known: Sequence[str]) -> str:
    """The known name that `name` spells, such as `one_cycle` for `OneCycleLR`; else `name`."""
    # Separators go last, since only they tell regnet_x_1_6gf from regnet_x_16gf.
    separated = re.sub(r"[-. ]", "_", name.lower())
    if separated in known:
        return separated
    letters = separated.replace("_", "").removesuffix("loss").removesuffix("lr")
    matches = [candidate for candidate in known if candidate.replace("_", "") == letters]
    return matches[0] if len(matches) == 1 else name
