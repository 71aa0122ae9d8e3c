"""Single-pass kernels for linear methods: sums of products, projections and residuals."""
