"""What is swept: `op_db`, `module_db`, and inputs at the edges that their random values miss."""

import copy
import math
import random
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch.func import functional_call
from torch.nn.utils.rnn import PackedSequence
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, SampleInput, UnaryUfuncInfo
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten


def _names(*patterns):
    return re.compile("|".join(patterns)).fullmatch


# No model or loss can use these.
LEFT_OUT = _names(
    r"(new_)?empty.*|resize_|resize_as_|as_strided.*",  # They expose memory, not values.
    r"jiterator.*|.*_attention_forward|torch\.ops\.aten\._(flash|efficient).*|.*_scaled_mm.*",
    r"sparse\..*|to_sparse|to|cdouble|chalf|hash_tensor",
    r".*_backward.*|_batch_norm_with_update|_?native_batch_norm.*|_segment_reduce.*",
    r"masked\..*",  # A prototype.
)
# Their loops take seconds to compile, or each sample leaves the device many times.
COSTLY = _names(
    r"linalg\.(?!vector_norm|cross|vecdot|diagonal|multi_dot).*|fft\..*|i?stft|special\..*poly.*",
    r"(cholesky|lu|svd|pca|triangular)(_.*)?|qr|geqrf|ormqr|pinverse|logdet|matrix_exp",
    r"grid_sampler_.d|unique.*|histogram.*|histc|nonzero.*|(nan)?quantile|searchsorted",
    r"nn\.(LSTM|GRU|RNN)",
    r"nn\.Transformer.*|nn\.MultiheadAttention|nn\.functional\.multi_head_attention_forward",
)
# Each takes seconds, so the quick slice leaves them out.
SLOW = _names(
    r".*(pool|bilinear|bicubic|trilinear|grid_sample|prod|CrossEntropy|CTC|ctc).*|cov|gradient|diff"
)
FEW = 6
# Some pooling and padding have thousands, from a grid of options.
MANY = 64
# Only their shapes and types can be compared.
RANDOM = _names(
    r"rand.*|bernoulli|multinomial|normal.*|uniform|cauchy|exponential|geometric|log_normal",
    r"nn\.functional\.(.*dropout.*|rrelu|fractional_max_pool.*)|(svd|pca)_lowrank",
    r"nn\.RReLU",
)
# Each vector's sign is the implementation's to choose.
UP_TO_SIGN = _names(r"(linalg\.)?(svd|qr|eigh?)")
# So is the order of equal values.
UP_TO_TIES = _names(r"m?sort|topk|kthvalue|mode|(nan)?median|cdist|nn\.functional\.pdist")
TAKES_MASKS = _names(
    r"log(cum)?sumexp|(log_)?softmax|(a|arg|cum)?(max|min)(\.reduction.*)?|sort|topk|sum|mean",
    r"nn\.functional\.max_pool.d",
)
# These compare values, and so could lose a NaN.
COMPARES = _names(
    r"(a|arg|cum)?(max|min)(\.reduction.*)?|aminmax|clamp|(scatter|index)_reduce\.am..|renorm",
    r"(linalg\.vector_)?norm(\.inf)?|(log_)?softmax|log(cum)?sumexp|sort|topk|kthvalue|median",
    r"nn\.functional\.((adaptive_)?max_pool.d|normalize|cosine_similarity|prelu|threshold)",
    r"nn\.functional\.(hinge|margin|triplet|smooth_l1|huber|cosine_emb|binary_cross).*",
)
ACTIVATIONS = _names(r"nn\.functional\.(.*elu6?|hard.*|soft(plus|shrink|sign)|.*sigmoid|mish|silu)")

FLOATS = [
    -100,
    -20,
    -6,
    -3,
    -2.5,
    -1,
    -0.5,
    -(2**-10),
    0,
    2**-10,
    0.1,
    0.5,
    1,
    1.5,
    2,
    3,
    6,
    20,
    100,
]
INTEGERS = [-1700002790, -(2**24) - 1, -7, -2, -1, 1, 2, 3, 3600, 20241299, 1700002790]


@dataclass
class Sample:
    """`function(device, *tensors)` gives a list of tensors."""

    label: str
    function: Callable
    tensors: list
    order: int  # How many times it can be differentiated.
    is_random: bool = False
    in_bf16: bool = False
    # The label of a sample that needs no second comparison, if this one traces just as it does.
    repeats: str | None = None


def subjects(most=MANY, cases=""):
    """For each operation and module, by name, a function that yields its samples.

    Of each dtype it takes at most `most` of PyTorch's, and always the same, and of those the ones
    whose label holds the pattern `cases`.
    """
    found = {module.name: partial(_of_module, module, most) for module in module_db}
    layers_first = sorted(op_db, key=lambda op: not op.name.startswith("nn."))
    found |= {op.full_name: partial(_of_operation, op, most) for op in layers_first}
    return {n: partial(_labelled, cases, s) for n, s in found.items() if not LEFT_OUT(n)}


def _labelled(pattern, samples):
    return (sample for sample in samples() if re.search(pattern, sample.label))


def _some(samples, most):
    numbered = list(enumerate(samples))
    if len(numbered) <= most:
        return numbered
    return sorted(random.Random(0).sample(numbered, most), key=lambda pair: pair[0])


def _of_operation(op, limit):
    for dtype in (torch.float32, torch.int64, torch.bool, torch.complex64):
        if not op.supports_dtype(dtype, "cpu"):
            continue
        torch.manual_seed(0)
        given = list(op.sample_inputs("cpu", dtype, set_seed=False))
        most = min(limit, FEW) if COSTLY(op.full_name) else limit
        if dtype.is_complex:
            most = 1 if most <= FEW else 3
        chosen = [(str(i), sample) for i, sample in _some(given, most)]
        chosen += [(f"edge{i}", sample) for i, sample in enumerate(_edges(op, dtype, given))]
        for label, sample in chosen:
            yield (called := _call(op, op.op, f"{_short(dtype)}/{label}", sample))
            if dtype.is_floating_point or dtype.is_complex:
                yield _under_no_grad(called)
        for i, sample in enumerate(_not_finite(op, given) if dtype.is_floating_point else []):
            yield replace(_call(op, op.op, f"float32/not finite {i}", sample), order=0)
        keeps_type = dtype.is_floating_point or not op.promotes_int_to_float
        if op.inplace_variant and chosen and keeps_type and not dtype.is_complex:
            label, sample = chosen[-1]
            in_place = partial(_on_a_copy, op.inplace_variant)
            yield _call(op, in_place, f"{_short(dtype)}/{label}/in place", sample)


def _under_no_grad(sample):
    """PyTorch and the runtimes choose other kernels when nothing requires a gradient."""
    label, function = f"{sample.label}/no_grad", torch.no_grad()(sample.function)
    return replace(sample, label=label, function=function, order=0, repeats=sample.label)


def _on_a_copy(function, first, *args, **kwargs):
    function(first := first.clone(), *args, **kwargs)
    return first


def _short(dtype):
    return str(dtype).removeprefix("torch.")


def _edges(op, dtype, given):
    """Kinks, ties, zeros, large integers, Python numbers and mixed types."""
    if dtype not in (torch.float32, torch.int64) or not given or COSTLY(op.full_name):
        return
    grid = torch.tensor(FLOATS if dtype.is_floating_point else INTEGERS, dtype=dtype)
    if isinstance(op, BinaryUfuncInfo):
        small = "pow" in op.name or "shift" in op.name or op.name == "ldexp"
        if small and not dtype.is_floating_point:
            grid = torch.arange(8)
        if op.name == "polar":  # A length is positive.
            grid = grid.abs() + 1
        options = given[0].kwargs
        yield SampleInput(grid, args=(grid.flip(0) > 0,), kwargs=options)
        yield SampleInput(grid, args=(grid.flip(0).int() % 5 + 1,), kwargs=options)
        for number in (3, 0.7) if op.supports_rhs_python_scalar else ():
            yield SampleInput(grid, args=(number,), kwargs=options)
        left, right = torch.cartesian_prod(grid, grid).T.contiguous()
        yield SampleInput(left, args=(right,), kwargs=options)
    elif isinstance(op, UnaryUfuncInfo) or ACTIVATIONS(op.full_name):
        if op.name == "byte":  # C leaves a negative float's conversion open.
            grid = grid.abs()
        if dtype.is_floating_point or op.name in ("abs", "neg", "round", "floor", "ceil", "trunc"):
            yield SampleInput(grid, args=given[0].args, kwargs=given[0].kwargs)
    else:
        wide = [s for s in given if isinstance(s.input, torch.Tensor) and s.input.numel() > 3]
        for _, sample in _some(wide, 2 if dtype.is_floating_point else 0):
            coarse = (sample.input / sample.input.abs().max() * 2).round()
            yield SampleInput(coarse.to(sample.input.dtype), args=sample.args, kwargs=sample.kwargs)


def _not_finite(op, given):
    """Masks hold infinities, and a NaN that vanished would hide a run's divergence."""
    grid = torch.tensor([-math.inf, -1, 0, 2, math.inf, math.nan])
    if isinstance(op, BinaryUfuncInfo):
        left, right = torch.cartesian_prod(grid, grid).T.contiguous()
        yield SampleInput(left, args=(right,), kwargs=given[0].kwargs)
    elif isinstance(op, UnaryUfuncInfo) or ACTIVATIONS(op.full_name):
        if op.name not in ("byte", "char", "short", "int", "long") and not COSTLY(op.full_name):
            yield SampleInput(grid, args=given[0].args, kwargs=given[0].kwargs)
    elif TAKES_MASKS(op.full_name):
        for _, sample in _some([s for s in given if s.input.numel() > 3], 2):
            for share in (0.5, 1):
                masked = sample.input.masked_fill(torch.rand_like(sample.input) <= share, -math.inf)
                yield SampleInput(masked, args=sample.args, kwargs=sample.kwargs)
    if not isinstance(op, BinaryUfuncInfo | UnaryUfuncInfo) and COMPARES(op.full_name):
        for _, sample in _some([s for s in given if s.input.numel() > 3], 4):
            holed = sample.input.masked_fill(torch.rand_like(sample.input) <= 0.3, math.nan)
            yield SampleInput(holed, args=sample.args, kwargs=sample.kwargs)


def _call(op, function, label, sample):
    kwargs = sample.kwargs | ({"device": "cpu"} if op.is_factory_function else {})
    tensors, fill = _split((sample.input, sample.args, kwargs))
    name = op.full_name

    def run(device, *tensors):
        first, args, kwargs = fill(tensors)
        if "device" in kwargs:
            kwargs["device"] = device
        if name == "tensor_split":  # PyTorch wants these on the CPU.
            args = tree_map_only(torch.Tensor, torch.Tensor.cpu, args)
        results = _tensors(function(first, *args, **kwargs))
        if "max_pool" in name and "not finite" in label and results[1:]:
            results[1] = results[1].masked_fill(results[0].isnan(), 0)  # A NaN's place may differ.
        if UP_TO_SIGN(name):
            return [result.abs() for result in results]
        is_stable = kwargs.get("stable")
        if UP_TO_TIES(name) and not is_stable and not label.split("/")[1].isdigit():
            return [results[0].detach()]
        if UP_TO_TIES(name) and not is_stable and not first.is_floating_point():
            return results[:1]
        return results

    order = op.supports_autograd + (op.supports_autograd and op.supports_gradgrad)
    if name == "prod" and sample.input.numel() > 32:
        order = 1  # For the second, PyTorch's formula loops over the values.
    is_random = bool(RANDOM(name) or kwargs.get("dropout_p") or _has_dropout(name, sample))
    return Sample(label, run, tensors, order, is_random and kwargs.get("training", True))


def _has_dropout(name, sample):
    return name.endswith("multi_head_attention_forward") and sample.args[9] > 0


def _of_module(info, limit):
    for training in (True, False) if info.train_and_eval_differ else (True,):
        torch.manual_seed(0)
        given = info.module_inputs_func(
            info, device="cpu", dtype=torch.float32, requires_grad=False, training=training
        )
        given = [sample for sample in given if sample.forward_input]
        for i, sample in _some(given, min(limit, FEW // 2) if COSTLY(info.name) else limit):
            made = sample.constructor_input
            module = info.module_cls(*made.args, **made.kwargs).train(training)
            for in_bf16 in (False, True):
                if in_bf16 and info.name == "nn.Transformer":
                    module = _with_gelu(module)
                label = f"{'bf16' if in_bf16 else 'float32'}/{'train' if training else 'eval'}{i}"
                forward = partial(_forward, info, label=label, given=sample.forward_input)
                yield (called := forward(module, in_bf16=in_bf16))
                if not info.train_and_eval_differ:  # So PyTorch says, of its own kernels.
                    called = forward(copy.deepcopy(module).eval(), in_bf16=in_bf16)
                yield _under_no_grad(called)


def _with_gelu(transformer):
    """In a deep model rounding to bf16 flips a ReLU, and with it a gradient."""
    transformer = copy.deepcopy(transformer)
    for layer in (*transformer.encoder.layers, *transformer.decoder.layers):
        layer.activation, layer.activation_relu_or_gelu = torch.nn.functional.gelu, 2
    return transformer


def _forward(info, module, label, given, in_bf16):
    """Buffers are among the results. In bf16 it runs as in a step: fp32 weights, and autocast."""
    if info.is_lazy:
        with torch.no_grad():
            module(*given.args, **given.kwargs)
    for part in module.modules() if module.training else ():
        if isinstance(part, torch.nn.Dropout):
            part.p = 0.0
        elif isinstance(getattr(part, "dropout", None), float):
            part.dropout = 0.0
    inputs = given.args, given.kwargs
    if in_bf16:
        inputs = tree_map_only(torch.Tensor, _halved, inputs)
    tensors, fill = _split((dict(module.named_parameters()), inputs))
    buffers = dict(module.named_buffers())

    def run(device, *tensors):
        weights, (args, kwargs) = fill(tensors)
        wide = next((t.dtype for t in tensors if t.dtype == torch.float64), None)
        state = {
            name: buffer.to(device, wide if buffer.is_floating_point() else None, copy=True)
            for name, buffer in buffers.items()
        }
        with torch.autocast(torch.device(device).type, torch.bfloat16, in_bf16 and not wide):
            results = functional_call(module, (weights, state), tuple(args), kwargs)
        return _tensors((results, state))

    order = 1 if in_bf16 else 1 + info.supports_gradgrad
    return Sample(label, run, tensors, order, bool(RANDOM(info.name)) and module.training, in_bf16)


def _halved(tensor):
    return tensor.bfloat16() if tensor.is_floating_point() else tensor


def _split(tree):
    """The tensors in `tree`, and a function that puts others in their places."""
    leaves, spec = tree_flatten(tree, is_leaf=lambda x: isinstance(x, torch.Size | PackedSequence))
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor | PackedSequence)]

    def fill(tensors):
        filled = list(leaves)
        for i, tensor in zip(places, tensors, strict=True):
            is_packed = isinstance(leaves[i], PackedSequence)
            filled[i] = PackedSequence(tensor, leaves[i].batch_sizes) if is_packed else tensor
        return tree_unflatten(filled, spec)

    return [leaves[i].data.resolve_conj().contiguous() for i in places], fill


def _tensors(tree):
    leaves = tree_leaves(tree)
    return [
        torch.as_tensor(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor | int | float)
    ]
