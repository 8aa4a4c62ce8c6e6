"""The on-disk format and the cache."""
