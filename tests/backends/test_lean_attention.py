"""The lean form's arithmetic, on the host."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from xlatrain.backends.attention.lean import lean_attention


def gradients(attend, inputs):
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    output = attend(*leaves)
    return output, *torch.autograd.grad(output.float().sin().sum(), leaves)


@pytest.mark.parametrize("key_heads", [1, 2, 6])
def test_grouped_heads_keep_their_own_masks_and_keys(key_heads):
    torch.manual_seed(0)
    inputs = [torch.randn(2, 6, 5, 8), *torch.randn(2, 2, key_heads, 7, 8)]
    mask = torch.rand(2, 6, 5, 7) < 0.3  # Some queries see nothing.
    with sdpa_kernel(SDPBackend.MATH):
        expected = gradients(
            lambda *qkv: F.scaled_dot_product_attention(*qkv, mask, scale=1, enable_gqa=True),
            inputs,
        )
    torch.testing.assert_close(gradients(lambda *qkv: lean_attention(*qkv, mask), inputs), expected)


def test_in_bf16_a_query_that_attends_to_one_key_gets_no_gradient_from_rounding():
    torch.manual_seed(0)
    inputs = torch.randn(3, 2, 2, 8, 16).bfloat16()
    own_key = torch.eye(8, dtype=torch.bool)
    _, by_query, by_key, _ = gradients(lambda *qkv: lean_attention(*qkv, own_key), inputs)
    assert not by_query.any() and not by_key.any()
