"""Losses that do not add up over batches, such as Dice: finding them, and training on them."""
