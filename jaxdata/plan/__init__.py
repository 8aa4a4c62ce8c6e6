"""Step -> rows, keys and mask, in 32-bit integers alone, for NumPy, JAX and TensorFlow alike."""
