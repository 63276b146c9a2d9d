"""Training a LightningModule by its own methods. Lightning itself is never imported."""
