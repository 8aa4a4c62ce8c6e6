"""The servers and the data of the benchmark of streaming."""
