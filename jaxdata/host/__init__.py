"""The tf.data graph and its kernels. Importing any module here loads TensorFlow."""
