"""Where examples come from: arrays, images, text and streams."""
