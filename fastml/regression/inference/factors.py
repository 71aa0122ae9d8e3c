"""A covariance in factored form, which stays accurate for collinear columns and large offsets."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from fastml._linalg import interruptible
from fastml._matrix import compute_row_norms


class NullSpace(NamedTuple):
    """The (p, m) directions that change no prediction, and a bound on each entry's error."""

    basis: np.ndarray
    errors: np.ndarray

    def transform(self, matrix: np.ndarray) -> "NullSpace":
        return NullSpace(matrix @ self.basis, np.abs(matrix) @ self.errors)

    def find_estimable(self) -> np.ndarray:
        """Return a mask of the parameters that no direction changes."""
        if not self.basis.size:
            return np.ones(len(self.basis), bool)
        return np.count_nonzero(np.abs(self.basis) > self.errors, axis=1) == 0


class CovarianceFactors(NamedTuple):
    """Target k has the covariance ``scales[k]**2 * loadings @ matrices[k] @ loadings.T``.

    ``loadings @ loadings.T`` is the inverse Hessian. `matrices` is None for the identity.
    """

    loadings: np.ndarray
    scales: np.ndarray
    matrices: np.ndarray | None
    null_space: NullSpace

    def transform(self, matrix: np.ndarray) -> "CovarianceFactors":
        """Return the factors of ``matrix @ parameters``."""
        return self._replace(
            loadings=matrix @ self.loadings, null_space=self.null_space.transform(matrix)
        )

    def normalize_loadings(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of `loadings` divided by their norms, and those norms."""
        norms = compute_row_norms(self.loadings)
        return self.loadings / np.where(norms > 0, norms, 1.0)[:, None], norms

    def compute_std_errors(self) -> np.ndarray:
        """Return (t, p) errors: NaN if not estimable, or if an indefinite matrix gives none."""
        if self.matrices is None:
            errors = self.scales[:, None] * compute_row_norms(self.loadings)
        else:
            directions, norms = self.normalize_loadings()
            variances = np.vecdot(directions @ self.matrices, directions)
            if np.count_nonzero(variances < 0):
                rounding = 1e-12 * np.abs(self.matrices).max(axis=(1, 2))[:, None]
                variances = np.where(variances < -rounding, np.nan, np.maximum(variances, 0.0))
            errors = self.scales[:, None] * norms * np.sqrt(variances)
        if self.null_space.basis.size:
            errors[:, ~self.null_space.find_estimable()] = np.nan
        return errors

    def compute_covariances(self) -> np.ndarray:
        """Return the (t, p, p) covariances, with NaN for parameters that are not estimable."""
        loadings = self.scales[:, None, None] * self.loadings
        loadings[:, ~self.null_space.find_estimable()] = np.nan
        products = (loadings if self.matrices is None else loadings @ self.matrices) @ loadings.mT
        return (products + products.mT) / 2

    def compute_wald_statistics(self, deviations: np.ndarray) -> tuple[np.ndarray, int]:
        """Return the statistic for each row of (t, p) `deviations`, and the covariance's rank."""
        directions, norms = self.normalize_loadings()
        left, singular_values, right = interruptible.svd(directions, full_matrices=False)
        rank = int(np.count_nonzero(singular_values > 1e-14 * len(norms) * singular_values[:1]))
        scaled = deviations / np.where(norms > 0, norms, 1.0)
        effects = scaled @ left[:, :rank] / singular_values[:rank] / self.scales[:, None]
        if self.matrices is None:
            return np.vecdot(effects, effects), rank
        pairs = zip(effects, right[:rank] @ self.matrices @ right[:rank].T, strict=True)
        return np.array([compute_wald_statistic(*pair) for pair in pairs]), rank

    def compute_inflation_factors(self, terms: list[list[int]], has_intercept: bool) -> list[float]:
        """Return each term's ``det(H[t, t]) * det(inv(H)[t, t])``, for the centered Hessian H."""
        directions, norms = self.normalize_loadings()
        null_basis = self.null_space.basis / np.where(norms > 0, norms, 1.0)[:, None]
        null_basis = null_basis / compute_row_norms(null_basis.T)
        gram_factor = np.linalg.inv(np.hstack([directions, null_basis]))[: directions.shape[1]]
        if has_intercept:
            constant = gram_factor[:, 0] / np.linalg.norm(gram_factor[:, 0])
            gram_factor = gram_factor - np.outer(constant, constant @ gram_factor)
        estimable = self.null_space.find_estimable()

        def compute_log_volume(columns: np.ndarray) -> float:
            return np.log(np.abs(linalg.qr(columns, mode="r")[0].diagonal())).sum()

        return [
            float(np.exp(2 * sum(map(compute_log_volume, (gram_factor[:, t], directions[t].T)))))
            if estimable[t].all()
            else np.inf
            for t in terms
        ]


def compute_wald_statistic(effects: np.ndarray, covariance: np.ndarray) -> float:
    """Return the Wald statistic of `effects`, or NaN unless `covariance` is positive definite."""
    if not len(effects):
        return np.nan
    eigenvalues, eigenvectors = interruptible.eigh(covariance)
    if not eigenvalues[0] > 1e-14 * eigenvalues[-1] > 0:
        return np.nan
    return np.square(effects @ eigenvectors / np.sqrt(eigenvalues)).sum()
