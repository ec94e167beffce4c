"""The `opencl` kind. Only workers import this."""
