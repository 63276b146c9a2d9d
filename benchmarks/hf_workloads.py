"""The transformers models, their data and the optimizer that every peer of theirs trains."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# AdamW, without decay and with clipping: the defaults of transformers' `Trainer`.
LR, CLIP_NORM = 5e-5, 1.0
# transformers' arguments for a run that neither logs nor saves, and ends when it is told to.
TRAINING_ARGUMENTS: dict[str, Any] = {
    "max_steps": 10**6,
    "learning_rate": LR,
    "lr_scheduler_type": "constant",
    "max_grad_norm": CLIP_NORM,
    "optim": "adamw_torch",  # Its default is fused, which XLA lacks.
    "logging_strategy": "no",
    "save_strategy": "no",
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_EXAMPLES, _VOCABULARY, _CLASSES = 2048, 8192, 10

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class HfWorkload:
    """A model that takes a batch as keywords, and computes its own loss."""

    title: str
    architecture: Callable[[], nn.Module]
    data: Callable[[], Batch]
    batch_size: int
    # What its speed is counted in, and how many of those an example has.
    unit: str
    units_in_example: int

    def model(self) -> Any:
        torch.manual_seed(0)
        return self.architecture().train()

    def batches(self) -> Iterator[Batch]:
        """Slices of tensors in memory, for ever: the cheapest loader that a peer could have."""
        columns, size = self.data(), self.batch_size
        for start in itertools.cycle(range(0, _EXAMPLES - size + 1, size)):
            yield {name: column[start : start + size] for name, column in columns.items()}

    def keys(self) -> dict[str, Any]:
        """The recipe's keys for this training, but for the model and the data."""
        optimizer = {"name": "adamw", "lr": LR, "weight_decay": 0, "clip_norm": CLIP_NORM}
        return {"optimizer": optimizer, "batch_size": self.batch_size}


def llama(layers: int = 8) -> HfWorkload:
    title = f"Llama, {layers} layers of 192, 2 x 256 tokens"
    return HfWorkload(title, partial(_llama, layers), partial(_texts, 256), 2, "tokens", 256)


def lora(layers: int = 30) -> HfWorkload:
    """With fewer than its 30 layers, the model keeps its first ones."""
    title = "LoRA on SmolLM2-135M, 2 x 128 tokens"
    return HfWorkload(title, partial(_lora, layers), partial(_texts, 128), 2, "tokens", 128)


def t5(layers: int = 4) -> HfWorkload:
    title = f"T5, {layers} + {layers} layers of 192, 4 x (128 + 32) tokens"
    return HfWorkload(title, partial(_t5, layers), partial(_pairs, 128, 32), 4, "tokens", 160)


def vit(layers: int = 6) -> HfWorkload:
    title = f"ViT, {layers} layers of 192, 8 images of 64 patches"
    return HfWorkload(title, partial(_vit, layers), partial(_images, 32), 8, "images", 1)


def _llama(layers: int) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes: dict[str, Any] = {"hidden_size": 192, "intermediate_size": 512}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 2, "vocab_size": _VOCABULARY}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, use_cache=False, **sizes))


def _lora(layers: int) -> nn.Module:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(
        SMOLLM2, num_hidden_layers=layers, use_cache=False, dtype=torch.float32
    )
    adapter = LoraConfig(
        task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules=["q_proj", "v_proj"]
    )
    return get_peft_model(base, adapter)


def _t5(layers: int) -> nn.Module:
    from transformers import T5Config, T5ForConditionalGeneration

    sizes: dict[str, Any] = {"d_model": 192, "d_ff": 768, "num_heads": 6, "d_kv": 32}
    sizes |= {"vocab_size": _VOCABULARY, "decoder_start_token_id": 0}
    return T5ForConditionalGeneration(T5Config(num_layers=layers, use_cache=False, **sizes))


def _vit(layers: int) -> nn.Module:
    from transformers import ViTConfig, ViTForImageClassification

    sizes: dict[str, Any] = {"hidden_size": 192, "intermediate_size": 768, "num_attention_heads": 3}
    sizes |= {"image_size": 32, "patch_size": 4, "num_labels": _CLASSES}
    return ViTForImageClassification(ViTConfig(num_hidden_layers=layers, **sizes))


def _noise(values: int, *shape: int) -> Tensor:
    """Speed does not depend on what the examples show."""
    return torch.randint(values, (_EXAMPLES, *shape), generator=torch.Generator().manual_seed(0))


def _texts(length: int) -> Batch:
    ids = _noise(_VOCABULARY, length)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.clone()}


def _pairs(length: int, target_length: int) -> Batch:
    ids, labels = _noise(_VOCABULARY, length), _noise(_VOCABULARY, target_length)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}


def _images(side: int) -> Batch:
    return {"pixel_values": _noise(256, 3, side, side) / 255, "labels": _noise(_CLASSES)}
