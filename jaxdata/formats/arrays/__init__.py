"""What the formats that hold plain arrays share: keys, splits, axis order, parts and samples."""
