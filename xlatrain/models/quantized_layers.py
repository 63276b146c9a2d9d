"""Frozen linear layers that hold their weight in 8 or 4 bits, and convert it for each product."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import wrap_torch_function

from xlatrain.backends.protocols import is_on_device
from xlatrain.compiled.rewrite import current_step
from xlatrain.hf.library import is_hf_model
from xlatrain.models.quantization import dequantize, quantize
from xlatrain.sharding.deferred import as_stored, trim_heap_after
from xlatrain.trees import Tensors

# The classes that are known to be one product and a bias, and whether their weight is [in, out].
_LINEAR = {
    "torch.nn.modules.linear.Linear": False,
    "transformers.models.falcon.modeling_falcon.FalconLinear": False,
    "transformers.pytorch_utils.Conv1D": True,
}


class QuantizedLinear(nn.Linear):
    """A linear layer whose parameters `weight` and `weight_scales` are a quantized matrix.

    They are sharded, stacked and recomputed as any frozen parameters are. The attribute `weight`
    gives the converted matrix, for code that reads it, such as DoRA's.
    """

    is_transposed: bool
    weight_scales: Tensor

    @classmethod
    def convert(cls, layer: Any, dtype: str) -> None:
        """Turn a layer into one of these in place, so that it keeps its hooks and its owners."""
        layer.is_transposed = _LINEAR[_class_name(layer)]
        matrix = as_stored(layer.weight.detach())
        matrix = matrix.T if layer.is_transposed else matrix
        layer.out_features, layer.in_features = matrix.shape
        codes, scales = quantize(matrix, dtype)
        # The scales come first, as models cast their input to the type of their first parameter.
        del layer.weight
        layer.weight_scales, layer.weight = nn.Parameter(scales, False), nn.Parameter(codes, False)
        layer.__class__ = cls
        trim_heap_after(matrix)

    @property
    def codes(self) -> Any:
        return self._parameters["weight"]

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        matrix: Tensor = dequantize(self.codes, self.weight_scales, self.in_features)
        return matrix.T if self.is_transposed else matrix

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = quantized_linear(input, self.codes, self.weight_scales, self.in_features)
        return output if self.bias is None else output + self.bias.to(output.dtype)


def quantize_layers(model: nn.Module, frozen: Iterable[str], dtype: str) -> int:
    """Quantize the linear layers whose weights are `frozen`, one at a time. Says how many.

    Tied weights stay as they are, and so do a language model's output layer and an adapter's own.
    """
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    spared, names = _spared(model), set(frozen)
    layers = [
        layer
        for name, layer in model.named_modules()
        if _class_name(layer) in _LINEAR and "forward" not in vars(layer) and layer not in spared
        if f"{name}.weight" in names and uses[id(layer.weight)] == 1
    ]
    for layer in layers:
        QuantizedLinear.convert(layer, dtype)
    return len(layers)


def quantized_layers(model: nn.Module) -> list[QuantizedLinear]:
    return [module for module in model.modules() if isinstance(module, QuantizedLinear)]


def count_parameters(model: nn.Module) -> int:
    """How many the model had before any layer was quantized."""
    count = sum(weight.numel() for weight in model.parameters())
    for layer in quantized_layers(model):
        count += layer.in_features * layer.out_features
        count -= layer.codes.numel() + layer.weight_scales.numel()
    return count


def _class_name(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def _spared(model: Any) -> set[nn.Module]:
    parts = [module.get_output_embeddings() for module in model.modules() if is_hf_model(module)]
    for module in model.modules():  # peft's layers name their own parts, which it saves.
        parts += [module._modules.get(name) for name in getattr(module, "adapter_layer_names", ())]
    return {layer for part in parts if isinstance(part, nn.Module) for layer in part.modules()}


@wrap_torch_function(lambda x, codes, scales, _: (x, codes, scales))
def quantized_linear(x: Tensor, codes: Tensor, scales: Tensor, columns: int) -> Tensor:
    """`F.linear` with a quantized weight. A `TorchFunctionMode` sees one call."""
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    step = current_step.get(None)
    backend = step.backend if step else None
    barrier = backend.barrier if backend and is_on_device(x, backend) else list
    return _Product.apply(x, codes, scales, columns, barrier, True)


class _Product(torch.autograd.Function):
    """A product with a quantized matrix or its transpose. Its gradient is the other of the two.

    The barrier makes each conversion wait for the other factor. Without it, XLA would convert all
    weights once, ahead of any loop, and keep them for the backward pass.
    """

    @staticmethod
    def forward(
        context: Any,
        x: Tensor,
        codes: Tensor,
        scales: Tensor,
        columns: int,
        barrier: Callable[[Tensors], Tensors],
        transposes: bool,
    ) -> Tensor:
        context.save_for_backward(codes, scales)
        context.reverse = columns, barrier, not transposes
        x, codes, scales = barrier([x, codes, scales])
        matrix = dequantize(codes, scales, columns).to(x.dtype)
        return x @ (matrix.T if transposes else matrix)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Any, ...]:
        return _Product.apply(*gradients, *context.saved_tensors, *context.reverse), *[None] * 5
