"""Getting batches onto devices."""
