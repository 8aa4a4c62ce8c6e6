"""Turns a pipeline, which only describes batches, into the streams that deliver them."""
