"""Minimizers: L-BFGS, line search, Levenberg-Marquardt and the interior-point method."""
