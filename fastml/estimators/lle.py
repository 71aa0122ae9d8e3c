"""Locally linear embedding with scikit-learn's interface."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from fastml._data import MatrixLike
from fastml.estimators._base import Constraints, accept_options, check_integer, check_number
from fastml.estimators._methods import wrap_public_methods
from fastml.estimators._neighbors import ALGORITHM_CONSTRAINTS, IndexedEstimator
from fastml.manifold.lle import METHODS, fit_lle, transform_lle
from fastml.pairwise import Metric, NeighborIndex, as_points

if TYPE_CHECKING:
    from sklearn.neighbors import NearestNeighbors


@dataclass(frozen=True)
class LLEState:
    """The parameters of the fit that `transform` also uses."""

    n_neighbors: int
    reg: float


@wrap_public_methods
class LocallyLinearEmbedding(IndexedEstimator):
    """Coordinates that preserve the linear relations between each point and its neighbors.

    Parameters
    ----------
    n_neighbors : int
        Neighbors of each point, itself excluded.
    n_components : int
    reg : float
        Regularization of each local fit, as a fraction of the trace of its Gram matrix.
    method : {"standard", "modified", "hessian", "ltsa"}
        One set of weights for each point, several, or its tangent space. As in scikit-learn,
        the last two minimize the same cost.
    modified_tol : float
        With ``"modified"``, a sum of null-space weights below this is treated as 0.
    verbose : bool
        Show a progress bar.
    eigen_solver, tol, max_iter, hessian_tol, neighbors_algorithm, random_state, n_jobs
        Accepted as in scikit-learn, and ignored: neighbors are exact, and eigenvectors converge.

    Attributes
    ----------
    embedding_ : ndarray of shape (n_samples, n_components)
        Centered, orthonormal columns. The largest entry of each is positive.
    reconstruction_error_ : float
        The sum of their eigenvalues.
    nbrs_ : sklearn.neighbors.NearestNeighbors
        An index of the fitted rows, built when it is read.
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Present if X had named columns.

    Examples
    --------
    >>> import numpy as np
    >>> from fastml import LocallyLinearEmbedding
    >>> angle = np.linspace(0, 5, 100)
    >>> arc = np.c_[np.cos(angle), np.sin(angle)]
    >>> line = LocallyLinearEmbedding(n_neighbors=4, n_components=1).fit_transform(arc)
    >>> bool(abs(np.corrcoef(line[:, 0], angle)[0, 1]) > 0.99)
    True
    """

    _state: LLEState
    _constraints: ClassVar[Constraints] = {
        **ALGORITHM_CONSTRAINTS,
        **dict.fromkeys(("n_neighbors", "n_components", "max_iter"), check_integer),
        **dict.fromkeys(("reg", "tol", "hessian_tol", "modified_tol"), check_number),
        "method": accept_options(*METHODS),
    }

    def __init__(
        self,
        *,
        n_neighbors: int = 5,
        n_components: int = 2,
        reg: float = 1e-3,
        eigen_solver: str = "auto",
        tol: float = 1e-6,
        max_iter: int = 100,
        method: str = "standard",
        hessian_tol: float = 1e-4,
        modified_tol: float = 1e-12,
        neighbors_algorithm: str = "auto",
        random_state: int | np.random.RandomState | None = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.n_components = n_components
        self.reg = reg
        self.eigen_solver = eigen_solver
        self.tol = tol
        self.max_iter = max_iter
        self.method = method
        self.hessian_tol = hessian_tol
        self.modified_tol = modified_tol
        self.neighbors_algorithm = neighbors_algorithm
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(self, X: MatrixLike, y: object = None) -> Self:
        """Embed X; y is ignored."""
        matrix = self._read_matrix(X)
        index = NeighborIndex(Metric(), as_points(matrix).copy())
        k, reg = int(self.n_neighbors), float(self.reg)
        self.embedding_, self.reconstruction_error_ = fit_lle(
            index,
            k,
            int(self.n_components),
            method=self.method,
            reg=reg,
            modified_tol=self.modified_tol,
            verbose=bool(self.verbose),
        )
        self._state = LLEState(k, reg)
        self._store_index(index, index.points)
        self._n_features_out = self.embedding_.shape[1]
        self._store_features(matrix)
        return self

    def transform(self, X: MatrixLike) -> np.ndarray:
        """Return the coordinates of X, from its reconstruction weights on fitted neighbors."""
        queries, _ = self._read_queries(X)
        embedding = self._validate_embedding()
        return transform_lle(
            queries, self._index, embedding, self._state.n_neighbors, self._state.reg
        )

    @property
    def nbrs_(self) -> "NearestNeighbors":
        """A nearest-neighbor index of the fitted rows."""
        from sklearn.neighbors import NearestNeighbors  # slow to import

        self._require_fitted()
        index = NearestNeighbors(
            n_neighbors=self._state.n_neighbors,
            algorithm=self.neighbors_algorithm,
            n_jobs=self.n_jobs,
        )
        return index.fit(self._training_data.points)
