"""The public ways to write data: saves, packs, the writer and shelves."""
