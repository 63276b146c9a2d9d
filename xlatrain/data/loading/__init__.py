"""From a data set to each core's batches."""
