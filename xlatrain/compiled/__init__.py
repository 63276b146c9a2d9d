"""The compiled step as a library. It knows no recipe, worker or data."""
