"""Which operations each runtime gets wrong or lacks, and what takes their place."""

import sys
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F

from xlatrain.backends import load_backend
from xlatrain.compiled.attention.choosing import (
    attention_on_torch_tpu,
    scaled_dot_product_attention,
)
from xlatrain.compiled.operations import (
    arithmetic,
    complex_numbers,
    convolution,
    draws,
    factories,
    matrices,
    maxima,
    normalization,
    reductions,
    shapes,
    spatial,
    special,
)
from xlatrain.compiled.operations.arithmetic import is_whole
from xlatrain.compiled.operations.complex_numbers import any_complex
from xlatrain.compiled.operations.kernels import Table, decomposed, on_host, register, when
from xlatrain.compiled.operations.shapes import any_empty, is_scalar


def _crops(_: torch.Tensor, padding: list[int]) -> bool:
    return min(padding) < 0


_TORCH_XLA: Table = [
    # Shapes that it refuses or crashes on.
    (
        when(is_scalar, shapes.as_vectors),
        """sum.dim_IntList prod.dim_int mean.dim max.dim min.dim amax amin argmax argmin
        all.dim any.dim logsumexp cumsum cumprod cummax _softmax _log_softmax sort topk kthvalue
        squeeze.dim squeeze.dims squeeze_copy gather scatter scatter_add index_select index_add
        index_copy index_fill.int_Scalar masked_scatter scatter_reduce""",
    ),
    (when(any_empty, on_host), "roll cumprod logsumexp linalg_slogdet"),
    (when(lambda _, repeats: 0 in repeats, on_host), "repeat"),
    (when(lambda x, *_: x.ndim == 1, shapes.nll_loss), "nll_loss_forward"),
    (
        when(_crops, decomposed),
        """reflection_pad1d reflection_pad2d reflection_pad3d
        replication_pad1d replication_pad2d replication_pad3d""",
    ),
    (shapes.diagonal, "diagonal.default diagonal_copy"),
    (shapes.diagonal_scatter, "diagonal_scatter"),
    (shapes.diag_embed, "diag_embed"),
    (shapes.pack, "_pack_padded_sequence"),
    # Complex numbers.
    (complex_numbers.from_parts, "complex"),
    (complex_numbers.polar, "polar"),
    (complex_numbers.reinterpret, "view_as_real view_as_complex"),
    (complex_numbers.conjugate, "_conj _conj_physical"),
    (when(any_complex, complex_numbers.magnitude), "abs"),
    (when(any_complex, complex_numbers.angle), "angle"),
    (when(any_complex, complex_numbers.divide), "div.Tensor div.Scalar"),
    (when(any_complex, complex_numbers.by_parts), "mean"),
    (when(any_complex, complex_numbers.either_part), "isnan isinf"),
    (when(any_complex, complex_numbers.convert), "_to_copy"),
    (when(any_complex, decomposed), "tanh_backward sigmoid_backward dist"),
    (when(any_complex, on_host), "var std var_mean std_mean logsumexp"),
    (when(any_complex, on_host), "linalg_slogdet linalg_inv_ex"),
    (when(lambda x, *_: x.dtype == torch.complex128, on_host), "_fft_c2c"),
    (on_host, "_fft_c2r"),  # torch_xla runs it there too, but crashes in its second gradient.
    (when(lambda blocks: any_complex(*blocks), on_host), "block_diag"),
    # Integers, bools and mixed types.
    (
        arithmetic.in_floats,
        """acos acosh asin asinh atan atan2 atanh cos cosh sin sinh tan tanh exp expm1 erf erfc
        erfinv reciprocal rsqrt sqrt sigmoid isnan isneginf logsumexp lgamma digamma""",
    ),
    (arithmetic.promoted, "clamp_min.Tensor clamp_max.Tensor remainder normal.Tensor_Tensor"),
    (arithmetic.floor_divide, "floor_divide"),
    (arithmetic.divide, "div.Tensor_mode div.Scalar_mode"),
    (arithmetic.power, "pow.Tensor_Tensor pow.Scalar"),
    (arithmetic.xlogy, "xlogy.Scalar_Self xlogy.Scalar_Other"),
    (reductions.accumulated, "cumsum cumprod"),
    (spatial.with_long_indices, "adaptive_max_pool2d"),
    (reductions.count_nonzero, "count_nonzero"),
    (when(is_whole, on_host), "avg_pool2d avg_pool3d"),
    # Wrong values or gradients.
    (
        reductions.in_fp32,
        """sum mean var std var_mean std_mean linalg_vector_norm logsumexp
        avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d""",
    ),
    (arithmetic.elu_backward, "elu_backward"),
    (
        decomposed,
        "hardtanh_backward hardsigmoid_backward hardswish_backward _chunk_cat pixel_shuffle",
    ),
    (draws.bernoulli_, "bernoulli_.float bernoulli_.Tensor"),
    (draws.bernoulli, "bernoulli.default"),
    (reductions.norm, "norm"),
    (reductions.vector_norm, "linalg_vector_norm"),
    (shapes.index_fill, "index_fill"),
    (reductions.largest_in_bags, "_embedding_bag_forward_only"),
    (reductions.place_of_extreme, "argmax argmin max.dim min.dim"),
    (reductions.over_all, "amax amin"),
    (reductions.extreme, "amax amin max.default min.default max.dim min.dim"),
    (reductions.cummax, "cummax"),
    (
        when(maxima.would_drop_nan, maxima.by_value),
        "maximum minimum clamp clamp_min clamp_max hardtanh",
    ),
    (
        when(maxima.would_drop_nan, maxima.over_values),
        """amax amin max.default min.default max.dim min.dim adaptive_max_pool2d
        max_pool2d_with_indices max_pool3d_with_indices""",
    ),
    (when(maxima.would_drop_nan, maxima.scattered), "scatter_reduce"),
    (reductions.pairwise_distances, "_pdist_forward"),
    (arithmetic.celu, "celu"),
    (arithmetic.clamp, "clamp.default"),
    (arithmetic.keeping_nan, "hardsigmoid softshrink"),
    (arithmetic.threshold, "threshold"),
    (arithmetic.log_sigmoid, "log_sigmoid"),
    (spatial.max_pool_with_indices, "max_pool2d_with_indices max_pool3d_with_indices"),
    (when(lambda x, _: x.is_floating_point(), arithmetic.remainder), "remainder.Tensor"),
    (reductions.logsumexp, "logsumexp"),
    (normalization.native_batch_norm, "native_batch_norm"),
    (spatial.average_pool, "avg_pool2d avg_pool3d"),
    (spatial.resize, "upsample_bilinear2d upsample_nearest2d"),
    (when(matrices.is_not_one_real_matrix, on_host), "_linalg_svd linalg_pinv"),
    # Autograd cannot see into these, and gives no gradient or none of the second order.
    (decomposed, "selu kl_div logdet inverse diag cross std.default std.dim svd qr"),
    (spatial.max_pool, "max_pool2d max_pool3d"),
    (matrices.inverse, "linalg_inv_ex"),
    (matrices.einsum, "einsum"),
    (matrices.slogdet, "linalg_slogdet"),
    # This would hold all of its scores in fp32.
    (scaled_dot_product_attention, "scaled_dot_product_attention"),
    # These would fall back to the CPU.
    (
        decomposed,
        """glu_backward logit_backward im2col col2im grid_sampler_2d upsample_nearest1d
        upsample_nearest3d upsample_linear1d upsample_bicubic2d upsample_trilinear3d
        _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d""",
    ),
    (reductions.distances, "_cdist_forward"),
    (normalization.weight_norm, "_weight_norm"),
    (matrices.vdot, "vdot"),
    (special.lgamma, "lgamma"),
    (special.digamma, "digamma"),
]


def _is_rehearsal(*_: Any) -> bool:
    return load_backend("torch_tpu").place().device == "cpu"


_TORCH_TPU: Table = [
    (attention_on_torch_tpu, "scaled_dot_product_attention"),
    (normalization.in_one_type, "native_layer_norm native_group_norm"),
    (arithmetic.floor_divide, "floor_divide"),
    (arithmetic.divide, "div.Tensor_mode div.Scalar_mode"),
    (when(is_whole, on_host), "max_pool2d_with_indices max_pool3d_with_indices"),
    (when(is_whole, spatial.max_pool), "tpu::_max_pool1d tpu::_max_pool2d tpu::_max_pool3d"),
    (
        spatial.pool_keeping_infinity,
        """tpu::_max_pool1d tpu::_max_pool2d tpu::_max_pool3d
        max_pool2d_with_indices max_pool3d_with_indices""",
    ),
    (
        spatial.max_pool_backward,
        "tpu::_max_pool1d_backward tpu::_max_pool2d_backward tpu::_max_pool3d_backward",
    ),
    (reductions.accumulated, "cumsum cumprod"),
    (when(_is_rehearsal, reductions.by_doubling), "cumsum cumprod"),
    (when(_is_rehearsal, on_host), "cummax cummin logcumsumexp"),
    (arithmetic.celu, "celu"),
    (arithmetic.fmod, "fmod"),
    (arithmetic.sign, "sign sgn"),
    (reductions.place_of_extreme, "argmax argmin max.dim min.dim"),
    (shapes.index_fill, "index_fill"),
    (shapes.index_put, "index_put.default _unsafe_index_put.default"),
    (reductions.extreme, "amax amin max.default min.default max.dim min.dim"),
    (when(any_empty, on_host), "gather rms_norm"),
    (when(is_scalar, shapes.as_vectors), "index_copy"),
    (when(lambda _, __, index: is_scalar(index), shapes.as_vectors), "index_select"),
    (when(_crops, decomposed), "replication_pad1d replication_pad2d replication_pad3d"),
    (when(any_complex, on_host), "nonzero_static"),
    (on_host, "hypot index_reduce cholesky_inverse cholesky_solve linalg_pinv"),
    (
        when(_is_rehearsal, on_host),
        "linalg_lu_factor_ex linalg_inv_ex _linalg_solve_ex embedding_bag",
    ),
    (when(is_whole, reductions.scatter_mean), "scatter_reduce"),
    (spatial.max_pool_with_indices, "max_pool2d_with_indices max_pool3d_with_indices"),
    (reductions.distances, "_cdist_forward"),
    (reductions.pairwise_distances, "_pdist_forward"),
    (arithmetic.power, "pow.Tensor_Tensor pow.Scalar"),
    (special.polygamma, "polygamma"),
    (decomposed, "ldexp.Tensor"),
    # These would fall back to the CPU.
    (decomposed, "smooth_l1_loss huber_loss upsample_linear1d upsample_trilinear3d"),
    (matrices.cell_with_biases, "_thnn_fused_lstm_cell _thnn_fused_gru_cell"),
    # The gradient of a grid has the wrong sign where it is reflected.
    (decomposed, "grid_sampler_2d"),
    (on_host, "grid_sampler_3d"),
    (when(_is_rehearsal, on_host), "repeat_interleave.Tensor masked_scatter"),
    (arithmetic.remainder_by_fmod, "remainder"),
    (decomposed, "leaky_relu_backward mish mish_backward"),
    (normalization.tracking_batch_norm, "native_batch_norm"),
    (normalization.centered, "native_batch_norm native_layer_norm native_group_norm"),
    (draws.normal, "normal.Tensor_Tensor normal.float_Tensor"),
    (draws.native_dropout, "native_dropout"),
    (draws.bernoulli_, "bernoulli_.float bernoulli_.Tensor"),
    (draws.bernoulli, "bernoulli.default"),
    (complex_numbers.conjugate_by_parts, "_conj"),
    (normalization.weight_norm, "_weight_norm"),
    # Their autograd is inside TorchTPU's kernel, where a trace would lose the gradient.
    (decomposed, "lstm.input gru.input avg_pool1d.default embedding_backward"),
]

# Each runtime's package, with the dispatcher's key for its device and its table.
_KERNELS = {
    "torch_xla": ("AutogradXLA", _TORCH_XLA),
    "torch_tpu": ("AutogradPrivateUse1", _TORCH_TPU),
}
_registering = threading.Lock()


def correct_kernels() -> None:
    """Correct each runtime that is loaded, from now until the process ends."""
    with _registering:
        for package in filter(sys.modules.get, _KERNELS):
            _registered(package)


@cache
def _registered(package: str) -> list[torch.library.Library]:
    key, table = _KERNELS[package]
    return register(table, key)


def _conv2d(*args: Any, **kwargs: Any) -> torch.Tensor:
    from xlatrain.backends.xla.runtime import lowers_for_cpu

    return (convolution.conv2d if lowers_for_cpu() else F.conv2d)(*args, **kwargs)


# What no kernel can correct: it takes no tensor, or must come before autocast. By device type.
FUNCTIONS: dict[Any, dict[str, Callable[..., Any]]] = {
    torch.arange: {"xla": factories.arange},
    torch.histc: dict.fromkeys(("xla", "tpu"), reductions.histc),
    torch.linspace: {"xla": partial(factories.from_host, torch.linspace)},
    torch.logspace: {"xla": partial(factories.from_host, torch.logspace)},
    torch.randperm: {"xla": draws.randperm},
    F.batch_norm: {"xla": normalization.batch_norm},
    F.conv2d: {"xla": _conv2d},
}
if _fused := getattr(F, "linear_cross_entropy", None):  # Only in recent releases of PyTorch.
    FUNCTIONS[_fused] = dict.fromkeys(("tpu", "cpu"), partial(matrices.autocast_by_hand, _fused))
