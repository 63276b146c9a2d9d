"""Which operations TorchTPU gets wrong or lacks, and what takes their place."""

from typing import Any

import torch

from xlatrain.backends import load_backend
from xlatrain.backends.fixes import (
    arithmetic,
    complex_numbers,
    draws,
    matrices,
    normalization,
    reductions,
    shapes,
    spatial,
    special,
)
from xlatrain.backends.fixes.arithmetic import is_whole
from xlatrain.backends.fixes.complex_numbers import any_complex
from xlatrain.backends.fixes.kernels import OpFixes, Table, decomposed, on_host, when
from xlatrain.backends.fixes.shapes import any_empty, crops, is_scalar
from xlatrain.backends.fixes.spatial import is_uneven
from xlatrain.backends.fx.op_fixes import FUNCTIONS
from xlatrain.backends.torch_tpu.attention import scaled_dot_product_attention


def _is_simulated(*_: Any) -> bool:
    return load_backend("torch_tpu").place().device == "cpu"


_KERNELS: Table = [
    (scaled_dot_product_attention, "scaled_dot_product_attention"),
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
    (when(_is_simulated, reductions.by_doubling), "cumsum cumprod"),
    (when(_is_simulated, on_host), "cummax cummin logcumsumexp"),
    (arithmetic.celu, "celu"),
    (matrices.scaled_addmm, "addmm.default"),
    (arithmetic.fmod, "fmod"),
    (arithmetic.sign, "sign sgn"),
    (reductions.place_of_extreme, "argmax argmin max.dim min.dim"),
    (shapes.index_fill, "index_fill"),
    (shapes.index_put, "index_put.default _unsafe_index_put.default"),
    (reductions.extreme, "amax amin max.default min.default max.dim min.dim"),
    (when(any_empty, on_host), "gather rms_norm"),
    (when(is_scalar, shapes.as_vectors), "index_copy"),
    (when(lambda _, __, index: is_scalar(index), shapes.as_vectors), "index_select"),
    (when(crops, decomposed), "replication_pad1d replication_pad2d replication_pad3d"),
    (when(any_complex, on_host), "nonzero_static"),
    (on_host, "hypot index_reduce cholesky_inverse cholesky_solve linalg_pinv"),
    (
        when(_is_simulated, on_host),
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
    (when(is_uneven, spatial.adaptive_max_pool), "adaptive_max_pool2d"),
    (spatial.adaptive_max_pool, "adaptive_max_pool3d"),
    (matrices.cell_with_biases, "_thnn_fused_lstm_cell _thnn_fused_gru_cell"),
    # The gradient of a grid has the wrong sign where it is reflected.
    (decomposed, "grid_sampler_2d"),
    (on_host, "grid_sampler_3d"),
    (when(_is_simulated, on_host), "repeat_interleave.Tensor masked_scatter"),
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

_FUNCTIONS = FUNCTIONS | {torch.histc: reductions.histc}

FIXES = OpFixes("tpu", _FUNCTIONS, _KERNELS, "AutogradPrivateUse1")
