"""The kernels as naive loops. The same source runs in Python and under `numba.njit`."""

import numpy as np


def compute_gram(X):
    n, d = X.shape
    lower_triangle = np.zeros((d, d))
    for i in range(n):
        for j in range(d):
            for k in range(j + 1):
                lower_triangle[j, k] += X[i, j] * X[i, k]
    return lower_triangle + np.tril(lower_triangle, -1).T


def compute_weighted_gram(X, weights):
    n, d = X.shape
    lower_triangle = np.zeros((d, d))
    for i in range(n):
        for j in range(d):
            weighted = weights[i] * X[i, j]
            for k in range(j + 1):
                lower_triangle[j, k] += weighted * X[i, k]
    return lower_triangle + np.tril(lower_triangle, -1).T


def compute_covariance(X):
    n, d = X.shape
    mean, lower_triangle = np.zeros(d), np.zeros((d, d))
    for i in range(n):
        for j in range(d):
            mean[j] += X[i, j]
    mean /= n
    for i in range(n):
        for j in range(d):
            centered = X[i, j] - mean[j]
            for k in range(j + 1):
                lower_triangle[j, k] += centered * (X[i, k] - mean[k])
    return (lower_triangle + np.tril(lower_triangle, -1).T) / (n - 1)


def compute_scatter(X, labels):
    n, d = X.shape
    counts = np.bincount(labels).reshape(-1, 1)
    means, within = np.zeros((len(counts), d)), np.zeros((d, d))
    for i in range(n):
        for j in range(d):
            means[labels[i], j] += X[i, j]
    grand_mean = means.sum(axis=0) / n
    means /= counts
    for i in range(n):
        mean = means[labels[i]]
        for j in range(d):
            centered = X[i, j] - mean[j]
            for k in range(j + 1):
                within[j, k] += centered * (X[i, k] - mean[k])
    centered_means = means - grand_mean
    return within + np.tril(within, -1).T, centered_means.T @ (counts * centered_means)


def compute_loss_gradient(X, y, coef):
    n, d = X.shape
    loss, gradient, intercept_gradient = 0.0, np.zeros(d), 0.0
    for i in range(n):
        residual = -y[i]
        for j in range(d):
            residual += X[i, j] * coef[j]
        loss += residual * residual
        intercept_gradient += 2 * residual
        for j in range(d):
            gradient[j] += 2 * residual * X[i, j]
    return loss, gradient, intercept_gradient
