"""Saves any object with `__len__` and `__getitem__`, such as a torch or Hugging Face data set."""
