"""Which operations PyTorch/XLA gets wrong or lacks, and what takes their place."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torch_xla
from torch_xla.experimental import gru

from xlatrain.backends.fixes import (
    arithmetic,
    complex_numbers,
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
from xlatrain.backends.fixes.arithmetic import is_whole
from xlatrain.backends.fixes.complex_numbers import any_complex
from xlatrain.backends.fixes.kernels import (
    Flag,
    OpFixes,
    Table,
    decomposed,
    on_host,
    when,
)
from xlatrain.backends.fixes.shapes import any_empty, crops, is_scalar
from xlatrain.backends.fixes.spatial import is_uneven
from xlatrain.backends.xla import device_fixes
from xlatrain.backends.xla.attention import may_use_splash, scaled_dot_product_attention

_KERNELS: Table = [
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
        when(crops, decomposed),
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
    (
        spatial.with_long_indices,
        "adaptive_max_pool2d max_pool2d_with_indices max_pool3d_with_indices",
    ),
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
        when(device_fixes.would_drop_nan, maxima.by_value),
        "maximum minimum clamp clamp_min clamp_max hardtanh logit",
    ),
    (
        when(device_fixes.would_drop_nan, maxima.over_values),
        """amax amin max.default min.default max.dim min.dim adaptive_max_pool2d
        max_pool2d_with_indices max_pool3d_with_indices""",
    ),
    (when(device_fixes.would_drop_nan, maxima.scattered), "scatter_reduce"),
    (reductions.pairwise_distances, "_pdist_forward"),
    (arithmetic.celu, "celu"),
    (arithmetic.clamp, "clamp.default"),
    (arithmetic.keeping_nan, "hardsigmoid softshrink"),
    (arithmetic.threshold, "threshold"),
    (arithmetic.log_sigmoid, "log_sigmoid"),
    (spatial.max_pool_with_indices, "max_pool2d_with_indices max_pool3d_with_indices"),
    (when(lambda x, _: x.is_floating_point(), arithmetic.remainder), "remainder.Tensor"),
    (reductions.logsumexp, "logsumexp"),
    (device_fixes.native_batch_norm, "native_batch_norm"),
    (spatial.average_pool, "avg_pool2d avg_pool3d"),
    (device_fixes.resize, "upsample_bilinear2d upsample_nearest2d"),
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
    (when(is_uneven, spatial.adaptive_average_pool), "_adaptive_avg_pool2d _adaptive_avg_pool3d"),
    (when(is_uneven, spatial.adaptive_max_pool), "adaptive_max_pool2d"),
    (spatial.adaptive_max_pool, "adaptive_max_pool3d"),
    (matrices.scaled_addmm, "addmm.default"),
    (reductions.distances, "_cdist_forward"),
    (normalization.weight_norm, "_weight_norm"),
    (matrices.vdot, "vdot"),
    (special.lgamma, "lgamma"),
    (special.digamma, "digamma"),
]


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.arange: factories.arange,
    torch.histc: reductions.histc,
    torch.linspace: partial(factories.from_host, torch.linspace),
    torch.logspace: partial(factories.from_host, torch.logspace),
    torch.randperm: draws.randperm,
    F.batch_norm: normalization.batch_norm,
    F.conv2d: device_fixes.conv2d,
}

_mark_step = torch_xla._XLAC._xla_step_marker


def _tracing_flags(is_tracing: Callable[[], bool]) -> Iterator[Flag]:
    def mark_step(*args: Any, **kwargs: Any) -> None:
        if not is_tracing():
            _mark_step(*args, **kwargs)

    # A left-over `torch_xla.sync()` or `xm.mark_step()` would run what has been traced so far,
    # and leave its values in the graph as constants.
    yield torch_xla._XLAC, "_xla_step_marker", mark_step
    # Importing torch_xla puts this in the place of `nn.GRU`. Its loop cannot be replayed.
    yield gru.GRU, "forward", torch.nn.modules.rnn.GRU.forward


FIXES = OpFixes("xla", _FUNCTIONS, _KERNELS, "AutogradXLA", _tracing_flags, may_use_splash)
