"""Loss gradients, and the steps of gradient descent and nonlinear least squares."""
