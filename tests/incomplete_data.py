"""Rows with missing values, and their Gaussian likelihood by its definition."""

import numpy as np
from scipy.optimize import minimize


def make_data(n=200, d=6, k=2, fraction=0.2, noise=0.7, seed=0):
    """Return complete rows, and a copy in which about `fraction` of the values is NaN."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, k)) @ rng.normal(size=(k, d)) + noise * rng.normal(size=(n, d))
    X += np.arange(d)
    return X, np.where(rng.random(X.shape) < fraction, np.nan, X)


def compute_scores(X, mean, covariance):
    """Return each row's log-density, and its residual times its precision, and that precision."""
    is_observed = ~np.isnan(X)
    is_pair = is_observed[:, None] & is_observed[:, :, None]
    blocks = np.where(is_pair, covariance, np.eye(len(mean)))
    precisions, residuals = np.linalg.inv(blocks) * is_pair, np.nan_to_num(X - mean)
    solved = np.matvec(precisions, residuals)
    constants = np.linalg.slogdet(blocks)[1] + is_observed.sum(axis=1) * np.log(2 * np.pi)
    return -0.5 * (np.vecdot(residuals, solved) + constants), solved, precisions


def maximize_directly(X, k, noise_count):
    """Return the mean and covariance that BFGS finds from a random start."""
    d = X.shape[1]

    def unpack(parameters):
        mean, loadings, noise_std = np.split(parameters, [d, d + d * k])
        loadings = loadings.reshape(d, k)
        return mean, loadings, noise_std, loadings @ loadings.T + np.eye(d) * noise_std**2

    def compute_loss(parameters):
        mean, loadings, noise_std, covariance = unpack(parameters)
        scores, solved, precisions = compute_scores(X, mean, covariance)
        change = precisions.sum(axis=0) - solved.T @ solved
        noise_gradient = (change.diagonal() * noise_std).reshape(noise_count, -1).sum(axis=1)
        return -scores.sum(), np.r_[
            -solved.sum(axis=0), (change @ loadings).ravel(), noise_gradient
        ]

    start = np.r_[np.nanmean(X, 0), np.random.default_rng(1).normal(size=d * k), [1] * noise_count]
    mean, *_, covariance = unpack(minimize(compute_loss, start, jac=True, tol=1e-7).x)
    return mean, covariance
