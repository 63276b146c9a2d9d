"""scikit-learn's 1,797 handwritten digits, which need no download."""

import torch

from xlatrain.data.splits import Arrays, Splits

LARGEST_VALUE = 16


def load_digits() -> Splits:
    import sklearn.datasets  # Slow to import, and no other source needs it.

    digits = sklearn.datasets.load_digits()
    images = torch.from_numpy(digits.images * (255 / LARGEST_VALUE)).round().byte().unsqueeze(1)
    labels = torch.from_numpy(digits.target).long()
    return Splits(Arrays((images, labels)), classes=[str(digit) for digit in range(10)])
