"""Hugging Face models and tokenizers. transformers is imported only when one is used."""
