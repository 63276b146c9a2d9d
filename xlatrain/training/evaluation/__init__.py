"""Running a model without training it: validation, `evaluate` and `predict`."""
