"""Which core holds which piece of a tensor. Arithmetic only: it needs no device."""
