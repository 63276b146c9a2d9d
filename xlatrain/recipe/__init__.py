"""Recipes: the typed schema, YAML, overrides and looking names up. Imports no torch."""
