"""Data: `sources` makes data sets, `loading` makes batches of them, and `io` reads files."""
