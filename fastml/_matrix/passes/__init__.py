"""The passes over a `DesignMatrix`: each sets up kernels and checks their results."""
