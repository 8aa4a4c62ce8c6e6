"""Reads shards in place, through an index: a store with everything but the images' bytes.

A format supplies a `scanning.Reader`, which walks one shard. `finding.index_of` finds the index or
has `building` make it, and `opening` turns it into a source.
"""
