"""Pictures: built-in data sets, folders, and their preparation."""
