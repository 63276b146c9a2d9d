"""What every data source hands to training."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import Dataset, default_collate

from xlatrain.errors import InputError
from xlatrain.recipe.schema import Data

# (batch, training) -> batch, traced into the step.
BatchTransform = Callable[[Any, bool], Any]
TEST_NAMES = ("test", "testing")


class Arrays(Dataset[Any]):
    """A data set in memory: a tensor, tuple or dict of tensors whose first axis is the example.

    Training reads it a batch at a time, and keeps it on the device when it fits.
    """

    def __init__(self, columns: Any) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(tree_leaves(self.columns)[0])

    def __getitem__(self, index: int | torch.Tensor) -> Any:
        return tree_map(lambda column: column[index], self.columns)


class Bucketed(Dataset[Any], ABC):
    """Examples of many lengths, which are padded to one of a few shapes."""

    @property
    @abstractmethod
    def bucket_numbers(self) -> np.ndarray | None:
        """For each example, the smallest bucket that holds it. None if there is only one."""

    @abstractmethod
    def padded(self, indices: torch.Tensor, among: torch.Tensor) -> Any:
        """The batch of `indices`, in the smallest shape that holds every example in `among`."""


@dataclass(frozen=True)
class Collate:
    """The user's functions that make a batch from examples. None stands for torch's default."""

    train: Callable[..., Any] | None
    # For prediction too.
    val: Callable[..., Any] | None

    @classmethod
    def shared(cls, function: Callable[..., Any]) -> "Collate":
        return cls(function, function)

    def __call__(self, examples: list[Any], training: bool = False) -> Any:
        function = (self.train if training else self.val) or default_collate
        keywords = {"training": training} if takes_training(function) else {}
        return function(examples, **keywords)


@dataclass(frozen=True)
class PromptFormat:
    """How training read its text, so that a prompt is read alike. A run's summary stores it."""

    # Those that hold the prompt, then the answer's. A chat or a lone text has only one.
    fields: list[str]
    is_chat: bool
    # The length to which a seq2seq model's validation inputs are cut.
    cut_to: int | None = None


@dataclass(frozen=True)
class Splits:
    """The training and validation data, and what is known about their examples."""

    train: Dataset[Any]
    val: Dataset[Any] | None = None
    classes: list[str] | None = None
    prepare: BatchTransform | None = None
    collate: Collate | None = None
    # One example as the model receives it, after `prepare`; None where it is not known.
    input_shape: tuple[int, ...] | None = None
    num_classes: int | None = None
    # For built-in images: makes new pictures into a data set like `val`.
    read_pictures: Callable[[Any], Dataset[Any]] | None = None
    # How each split's rows become examples, if it is one of Hugging Face's `datasets`.
    row_formats: tuple[Any, ...] = ()
    # What `val` is called, if it is a test split that the recipe does not name as validation.
    test_split: str | None = None
    # If `val` was held out: whether each example of the whole went there.
    is_held_out: np.ndarray | None = None
    # What names each validation example: its image's id, or else its row in the whole.
    val_ids: np.ndarray | None = None
    # The columns of `data.labels`: the id's, then the label's.
    label_columns: list[str] | None = None
    # In proportion to how often each training example is drawn; None is once an epoch.
    sample_weights: torch.Tensor | None = None
    # Hugging Face's, to be saved with the model.
    tokenizer: Any = None
    # If the text has tokens that were added to it: the size that the embeddings must grow to.
    vocab_size: int | None = None
    # For text that xlatrain has tokenised.
    prompt_format: PromptFormat | None = None
    # If that text has answers: the number of validation records, and a reader of some by number.
    val_records: tuple[int, Callable[[list[int]], list[Any]]] | None = None


def validation_name(names: Collection[str], usual: Sequence[str], section: Data) -> str | None:
    """Which of a source's splits is scored: `data.val_split`, or else the first of the `usual`."""
    found = {name.lower(): name for name in names if name.lower() not in ("train", "training")}
    if section.val_split is None:
        return next((found[name] for name in usual if name in found), None)
    if section.val_split.lower() not in found:
        raise InputError(
            f"data.val_split is {section.val_split!r}, but beside its training split the data has "
            f"{', '.join(found.values()) or 'no named split'}."
        )
    return found[section.val_split.lower()]


def takes_training(function: Callable[..., Any]) -> bool:
    """Whether a user's transform or collate_fn has a `training` parameter."""
    try:
        return "training" in inspect.signature(getattr(function, "forward", function)).parameters
    except ValueError:  # It is written in C.
        return False


def refuse_keys(section: Data, keys: tuple[str, ...], reason: str) -> None:
    """Raises InputError if the recipe sets a key that this source of data would ignore."""
    for key in keys:
        if getattr(section, key) not in (None, False, {}):
            raise InputError(f"data.{key} {reason}. Remove it.")
