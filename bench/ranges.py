"""The ranges from which the random sweep draws the shapes of each case."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bench import data
from bench.case import LAYOUTS, Shape

FLOAT_FORMS = tuple(form for form in LAYOUTS if form != "uint8")
COLUMN_STRUCTURES = ("plain", "plain", "ill", "one-hot")
PRODUCTS_PER_ELEMENT = 200  # multiplications that take about as long as generating one element of X


@dataclass(frozen=True)
class ShapeRange:
    """Bounds for the sizes, which are drawn log-uniformly, and choices for the other fields.

    `estimate_cost` returns the work for a shape, in elements of X. `accepts_shape` returns True
    where the correctness check of the case is valid.
    """

    n: tuple[float, float] = (20, 1e7)
    d: tuple[float, float] = (1, 5_000)
    forms: tuple[str, ...] = LAYOUTS
    columns: tuple[str, ...] = ("plain",)
    weighted: bool = False
    n_targets: tuple[int, int] = (1, 1)
    n_classes: tuple[int, int] = (10, 10)
    estimate_cost: Callable[[Shape], float] = lambda s: (
        s.n * s.d * (1 + min(s.n, s.d) / PRODUCTS_PER_ELEMENT)
    )
    accepts_shape: Callable[[Shape], bool] = lambda shape: True

    def draw_shape(self, rng, budget):
        """Return a shape whose cost is at most `budget`, or None after 1,000 rejected draws."""

        def draw_size(low, high):
            return min(int(low * ((high + 1) / low) ** rng.random()), int(high))

        forms = [form for form in self.forms if data.is_form_available(form)]
        for _ in range(1_000):
            shape = Shape(
                draw_size(*self.n),
                draw_size(*self.d),
                str(rng.choice(forms)),
                str(rng.choice(self.columns)),
                self.weighted and rng.random() < 0.3,
                draw_size(*self.n_targets) if rng.random() < 0.3 else 1,
                draw_size(*self.n_classes),
            )
            output_size = shape.n * max(shape.n_targets, shape.n_classes / 10)
            has_enough_rows = (
                self.n_classes[0] == self.n_classes[1] or shape.n >= 3 * shape.n_classes
            )
            if (
                self.estimate_cost(shape) + output_size <= budget
                and has_enough_rows
                and self.accepts_shape(shape)
            ):
                return shape
        return None


def is_tall(shape):
    return shape.n >= 4 * shape.d


def make_element_cost(factor):
    return lambda shape: factor * shape.n * (shape.d + 2)


def make_pairwise_cost(factor):
    return lambda shape: shape.n**2 * (factor + shape.d / PRODUCTS_PER_ELEMENT)


def estimate_gram_cost(shape):
    """Return the cost of a job with a d × d result, which a peer may also factorize."""
    return (shape.n + shape.d) * shape.d * (1 + shape.d / PRODUCTS_PER_ELEMENT)


def make_polynomial_cost(factor):
    return lambda s: (
        factor * ShapeRange().estimate_cost(s._replace(d=int(np.prod(s.d + np.arange(1, 4)) // 6)))
    )


GENERAL_RANGE = ShapeRange(columns=COLUMN_STRUCTURES)
GRAM_RANGE = replace(GENERAL_RANGE, estimate_cost=estimate_gram_cost)
LINEAR_RANGE = replace(GENERAL_RANGE, weighted=True, n_targets=(2, 200))
CLASSIFICATION_RANGE = ShapeRange(n_classes=(2, 500), estimate_cost=estimate_gram_cost)
POLYNOMIAL_RANGE = ShapeRange(
    n=(400, 1e7), d=(1, 8), forms=FLOAT_FORMS, estimate_cost=make_polynomial_cost(1)
)
INFERENCE_RANGE = ShapeRange(
    estimate_cost=lambda shape: 5 * estimate_gram_cost(shape), accepts_shape=is_tall
)
DESCENT_RANGE = ShapeRange(forms=FLOAT_FORMS, estimate_cost=make_element_cost(5))
CURVE_FIT_RANGE = ShapeRange(d=(2, 2), forms=("float64",), estimate_cost=make_element_cost(5))
MISSING_RANGE = ShapeRange(
    n=(500, 1e6),
    d=(20, 200),
    forms=("float64", "float32", "fortran", "pandas", "polars"),
    estimate_cost=lambda shape: 2 * shape.d * estimate_gram_cost(shape),
)
FACTOR_RANGE = ShapeRange(
    n=(100, 1e7), d=(20, 5_000), estimate_cost=lambda shape: 20 * estimate_gram_cost(shape)
)
ICA_RANGE = ShapeRange(
    d=(2, 200),
    forms=FLOAT_FORMS,
    estimate_cost=make_element_cost(20),
    accepts_shape=lambda s: s.n > 1_000 * s.d,
)
KMEANS_RANGE = ShapeRange(n=(100, 1e7), estimate_cost=lambda shape: shape.n * (5 * shape.d + 100))
PAIRWISE_RANGE = ShapeRange(d=(3, 5_000), estimate_cost=make_pairwise_cost(2))
TIE_FREE_RANGE = replace(
    PAIRWISE_RANGE, forms=FLOAT_FORMS, estimate_cost=make_pairwise_cost(10)
)  # libraries break distance ties differently
QUERY_RANGE = ShapeRange(
    n=(50, 1e7), d=(3, 1_000), estimate_cost=lambda shape: shape.n * (200 + 5 * shape.d)
)
BASIS_RANGE = ShapeRange(
    n=(300, 1e7), d=(1, 15), forms=FLOAT_FORMS, estimate_cost=make_element_cost(10)
)
TABLE_RANGE = ShapeRange(
    n=(200, 1e7), d=(8, 8), forms=("pandas",), estimate_cost=make_element_cost(10)
)
ONE_HOT_RANGE = ShapeRange(
    n=(300, 1e7),
    d=(20, 5_000),
    forms=("float64",),
    estimate_cost=lambda shape: 100 * shape.n + shape.d**3 / PRODUCTS_PER_ELEMENT,
    accepts_shape=lambda shape: is_tall(shape) and shape.d % 10 == 0,  # ten variables
)
TEXT_RANGE = ShapeRange(
    n=(500, 1e6), d=(500, 1e5), forms=("float64",), estimate_cost=lambda s: 1_000 * (s.n + s.d)
)
WIDE_TEXT_RANGE = replace(
    TEXT_RANGE,
    n=(100, 1e6),
    estimate_cost=lambda shape: 300 * shape.n + 30 * shape.d,
    accepts_shape=lambda shape: shape.n < shape.d,
)

SHAPE_RANGES = {
    "gram": GRAM_RANGE,
    "weighted_gram": GRAM_RANGE,
    "covariance": GRAM_RANGE,
    "scatter": CLASSIFICATION_RANGE,
    "loss_gradient": ShapeRange(estimate_cost=make_element_cost(1)),
    "LinearRegression": LINEAR_RANGE,
    "Ridge": LINEAR_RANGE,
    "PCA": GENERAL_RANGE,
    "PCA_leading": replace(GENERAL_RANGE, d=(6, 5_000)),
    "LDA": replace(CLASSIFICATION_RANGE, accepts_shape=is_tall),
    "ill_conditioned": ShapeRange(forms=FLOAT_FORMS, accepts_shape=is_tall),
    "StandardScaler": ShapeRange(estimate_cost=make_element_cost(1)),
    "StandardScaler_transform": ShapeRange(estimate_cost=make_element_cost(1)),
    "pipeline": GENERAL_RANGE,
    "pipeline_PCA": ShapeRange(d=(11, 5_000), accepts_shape=is_tall),
    "pipeline_cross_val_score": ShapeRange(
        n=(50, 1e7), estimate_cost=lambda shape: 10 * GENERAL_RANGE.estimate_cost(shape)
    ),
    "table_flights": TABLE_RANGE,
    "table_flights_predict": TABLE_RANGE,
    "table_flights_by_plane": TABLE_RANGE,
    "table_diamonds": TABLE_RANGE,
    "table_diamonds_predict": TABLE_RANGE,
    "table_wage_panel": TABLE_RANGE,
    "absorb_workers": replace(TABLE_RANGE, d=(4, 20), estimate_cost=make_element_cost(300)),
    "linear_predict": ShapeRange(n_targets=(2, 200)),
    "PCA_transform": ShapeRange(d=(2, 5_000)),
    "LDA_predict": CLASSIFICATION_RANGE,
    "LDA_transform": replace(CLASSIFICATION_RANGE, d=(2, 5_000), n_classes=(3, 500)),
    "LDA_predict_proba": replace(
        CLASSIFICATION_RANGE, estimate_cost=lambda s: estimate_gram_cost(s) + s.n * s.n_classes
    ),
    "PCA_all_transform": ShapeRange(),
    "PCA_inverse_transform": ShapeRange(accepts_shape=lambda shape: shape.d <= shape.n),
    "linear_score": ShapeRange(n_targets=(2, 200)),
    "PCA_score": ShapeRange(
        d=(3, 5_000), estimate_cost=lambda shape: 3 * estimate_gram_cost(shape)
    ),
    "LDA_score": CLASSIFICATION_RANGE,
    "RidgeCV": replace(
        LINEAR_RANGE,
        estimate_cost=lambda shape: 5 * shape.n_targets**0.5 * GENERAL_RANGE.estimate_cost(shape),
    ),
    "RidgeCV_5_fold": replace(
        LINEAR_RANGE, estimate_cost=lambda shape: 50 * GENERAL_RANGE.estimate_cost(shape)
    ),
    "LogisticRegression": ShapeRange(
        forms=FLOAT_FORMS,
        weighted=True,
        n_classes=(2, 10),
        estimate_cost=lambda s: 5 * s.n_classes * GENERAL_RANGE.estimate_cost(s),
    ),
    **dict.fromkeys(
        ["PoissonRegressor", "GammaRegressor", "TweedieRegressor"],
        ShapeRange(
            forms=FLOAT_FORMS,
            weighted=True,
            n_classes=(2, 2),
            estimate_cost=lambda shape: 10 * GENERAL_RANGE.estimate_cost(shape),
        ),
    ),
    "LogisticRegression_l1_text": TEXT_RANGE,
    "table_flights_logistic": replace(TABLE_RANGE, estimate_cost=make_element_cost(100)),
    **dict.fromkeys(
        ["Lasso", "ElasticNet"],
        ShapeRange(
            forms=FLOAT_FORMS,
            weighted=True,
            estimate_cost=lambda shape: 10 * GENERAL_RANGE.estimate_cost(shape),
        ),
    ),
    "lasso_path": ShapeRange(
        d=(1, 1_000),
        forms=FLOAT_FORMS,
        n_targets=(2, 8),
        estimate_cost=lambda shape: 300 * shape.n_targets * estimate_gram_cost(shape),
    ),
    **dict.fromkeys(
        ["LassoCV", "ElasticNetCV"],
        ShapeRange(
            forms=FLOAT_FORMS,
            weighted=True,
            estimate_cost=lambda shape: 100 * estimate_gram_cost(shape),
        ),
    ),
    "f_regression": ShapeRange(estimate_cost=make_element_cost(1)),
    "f_classif": replace(CLASSIFICATION_RANGE, estimate_cost=make_element_cost(1)),
    "SequentialFeatureSelector": ShapeRange(
        d=(4, 12), estimate_cost=make_element_cost(200), accepts_shape=is_tall
    ),
    "summary": INFERENCE_RANGE,
    "summary_HC3": INFERENCE_RANGE,
    "summary_cluster": INFERENCE_RANGE,
    "summary_two_way": INFERENCE_RANGE,
    "summary_HAC": INFERENCE_RANGE,
    "predict_interval": INFERENCE_RANGE,
    "PolynomialRegression": POLYNOMIAL_RANGE,
    "PolynomialRegression_ridge": POLYNOMIAL_RANGE,
    "PolynomialRegression_degree": replace(
        POLYNOMIAL_RANGE, n=(1_000, 1e7), estimate_cost=make_polynomial_cost(20)
    ),
    "BasisRegression": ShapeRange(
        forms=FLOAT_FORMS,
        estimate_cost=lambda s: 5 * GENERAL_RANGE.estimate_cost(s),
        accepts_shape=is_tall,
    ),
    "BasisRegression_predict": BASIS_RANGE,
    "BasisRegression_score": BASIS_RANGE,
    "splines": BASIS_RANGE,
    "splines_predict": BASIS_RANGE,
    "descent_squared": DESCENT_RANGE,
    "descent_huber": DESCENT_RANGE,
    "PLSRegression": ShapeRange(
        d=(10, 5_000), forms=FLOAT_FORMS, n_targets=(1, 5), estimate_cost=make_element_cost(30)
    ),
    "PLSRegressionCV": ShapeRange(
        n=(50, 1e7), d=(10, 5_000), forms=FLOAT_FORMS, estimate_cost=make_element_cost(300)
    ),
    "CCA": ShapeRange(
        n=(200, 1e7), d=(5, 100), forms=FLOAT_FORMS, estimate_cost=make_element_cost(100)
    ),
    "HuberRegressor": ShapeRange(
        d=(1, 500), forms=FLOAT_FORMS, weighted=True, estimate_cost=make_element_cost(30)
    ),
    "QuantileRegressor": ShapeRange(
        n=(20, 1e4), d=(1, 100), forms=FLOAT_FORMS, estimate_cost=make_element_cost(300)
    ),
    "QuantileRegressor_sparse": ShapeRange(
        n=(100, 3_000), d=(50, 5_000), forms=("float64",), estimate_cost=lambda s: s.n**2 + s.d
    ),
    "QuantileRegressor_wide": ShapeRange(
        n=(20, 300),
        forms=FLOAT_FORMS,
        estimate_cost=lambda shape: shape.n**2 * shape.d,
        accepts_shape=lambda shape: shape.n < shape.d,
    ),
    "SGDRegressor": DESCENT_RANGE,
    "NonlinearRegression": ShapeRange(
        d=(1, 30),
        forms=FLOAT_FORMS,
        estimate_cost=lambda shape: 2 * shape.n * (shape.d + 2) ** 2,
        accepts_shape=lambda shape: shape.n >= 20 * shape.d,
    ),
    "curve_fit": CURVE_FIT_RANGE,
    "curve_fit_jac": CURVE_FIT_RANGE,
    "curve_fit_called": CURVE_FIT_RANGE,
    "curve_fit_robust": CURVE_FIT_RANGE,
    "FactorAnalysis": FACTOR_RANGE,
    "FactorAnalysis_transform": FACTOR_RANGE,
    "FactorAnalysis_score_samples": FACTOR_RANGE,
    "PCA_missing": MISSING_RANGE,
    "FactorAnalysis_missing": MISSING_RANGE,
    "FastICA": ICA_RANGE,
    "FastICA_deflation": ICA_RANGE,
    "TruncatedSVD_dense": ShapeRange(d=(7, 5_000)),
    "TruncatedSVD_counts": TEXT_RANGE,
    "TruncatedSVD_tfidf": TEXT_RANGE,
    "TruncatedSVD_randomized": TEXT_RANGE,
    "PCA_counts": TEXT_RANGE,
    "PCA_tfidf": TEXT_RANGE,
    "PCA_text": WIDE_TEXT_RANGE,
    "Ridge_text": WIDE_TEXT_RANGE,
    "LinearRegression_one_hot": ONE_HOT_RANGE,
    "Ridge_one_hot": ONE_HOT_RANGE,
    "PCA_one_hot": ONE_HOT_RANGE,
    "NMF": ShapeRange(d=(20, 5_000), estimate_cost=make_element_cost(100)),
    "NMF_counts": TEXT_RANGE,
    "NMF_KL_counts": TEXT_RANGE,
    "NMF_KL": ShapeRange(d=(20, 5_000), estimate_cost=make_element_cost(500)),
    "FastICA_transform": replace(BASIS_RANGE, d=(2, 30)),
    "KMeans_lloyd": KMEANS_RANGE,
    "KMeans": replace(KMEANS_RANGE, d=(3, 5_000)),  # ties in 1-D change the initial centers
    "KMeans_predict": replace(KMEANS_RANGE, forms=("float64", "float32", "uint8", "fortran")),
    "KMeans_transform": replace(KMEANS_RANGE, forms=("float64", "float32", "uint8", "fortran")),
    "KMeans_score": QUERY_RANGE,
    "neighbors": replace(PAIRWISE_RANGE, n=(300, 1e7), estimate_cost=make_pairwise_cost(0.3)),
    "KernelPCA": PAIRWISE_RANGE,
    "KernelPCA_transform": QUERY_RANGE,
    "ClassicalMDS": replace(PAIRWISE_RANGE, estimate_cost=make_pairwise_cost(10)),
    "ClassicalMDS_precomputed": replace(PAIRWISE_RANGE, estimate_cost=make_pairwise_cost(10)),
    "MDS": replace(PAIRWISE_RANGE, estimate_cost=make_pairwise_cost(50)),
    "MDS_nonmetric": replace(PAIRWISE_RANGE, estimate_cost=make_pairwise_cost(200)),
    "Isomap": TIE_FREE_RANGE,
    "Isomap_transform": replace(QUERY_RANGE, forms=FLOAT_FORMS),
    "LocallyLinearEmbedding": TIE_FREE_RANGE,
    # With odd n, one point ties with a median, and rounding decides it in scikit-learn.
    "LocallyLinearEmbedding_modified": replace(
        TIE_FREE_RANGE, accepts_shape=lambda shape: shape.n % 2 == 0
    ),
    "LocallyLinearEmbedding_ltsa": TIE_FREE_RANGE,
    "LocallyLinearEmbedding_transform": replace(QUERY_RANGE, forms=FLOAT_FORMS),
    **dict.fromkeys(
        ["UMAP", "densMAP"],
        replace(
            PAIRWISE_RANGE, n=(1_000, 1e7), estimate_cost=lambda shape: shape.n * (4_000 + shape.d)
        ),
    ),
    "kneighbors_graph": TIE_FREE_RANGE,
    "SpectralEmbedding": TIE_FREE_RANGE,
    "trustworthiness": TIE_FREE_RANGE,
    # Below 1,000 points the local minimum is random, so KL can differ from a peer's by over 1%.
    "TSNE": replace(
        PAIRWISE_RANGE, n=(1_000, 1e7), estimate_cost=lambda shape: shape.n * (8_000 + shape.d)
    ),
}
