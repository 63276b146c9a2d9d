"""The forms that `scaled_dot_product_attention` takes, and the choice of one."""
