"""KernelPCA against scikit-learn, and against exact arithmetic where that loses precision."""

import pickle
from decimal import Decimal, localcontext

import numpy as np
import pytest
from forms import FORMS, make_integer_matrix
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn import decomposition
from sklearn.exceptions import NotFittedError
from sklearn.metrics import pairwise_kernels
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastml import KernelPCA

rng = np.random.default_rng(0)
X, QUERIES = (rng.normal(size=(n, 4)) * [2, 1.5, 1, 0.5] + 0.5 for n in (700, 23))


def compute_laplacian_kernel(a, b, width):
    return np.exp(-abs(a - b).sum() / width)


def double_center(matrix):
    matrix = matrix - matrix.mean(axis=0)
    return matrix - matrix.mean(axis=1, keepdims=True)


def assert_close(actual, expected, tolerance=1e-8):
    assert_allclose(actual, expected, rtol=0, atol=tolerance * abs(expected).max())


@parametrize_with_checks(
    [
        KernelPCA(),
        KernelPCA(2, kernel="rbf", fit_inverse_transform=True),
        KernelPCA(2, kernel="precomputed"),
        KernelPCA(2, kernel="poly", n_landmarks=8),
    ]
)
def test_estimator_contract(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("n", "options"),
    [
        *((n, {"kernel": name}) for name in ("linear", "cosine", "rbf", "poly") for n in (40, 700)),
        (700, {"kernel": "sigmoid", "gamma": 0.002, "coef0": 0.3}),
        (40, {"kernel": "sigmoid", "gamma": 0.01, "coef0": -0.5}),
        (40, {"kernel": "poly", "degree": 2.5, "gamma": 0.01}),
        (40, {"kernel": compute_laplacian_kernel, "kernel_params": {"width": 5}}),
    ],
)
def test_matches_scikit_learn(n, options):
    options = {"fit_inverse_transform": True, "alpha": 30, **options}
    model, reference = (
        KernelPCA(3, **options),
        decomposition.KernelPCA(3, random_state=0, **options),
    )
    assert_close(model.fit_transform(X[:n]), reference.fit_transform(X[:n]))
    mean = X[:n].mean(axis=0) * (options["kernel"] == "linear")  # omitted by scikit-learn
    reference.dual_coef_ -= mean / options["alpha"]
    for attribute in (key for key in vars(reference) if key.endswith("_")):
        assert_close(getattr(model, attribute), np.array(getattr(reference, attribute)), 1e-7)
    Z = reference.transform(QUERIES)
    assert_close(model.transform(QUERIES), Z)
    assert_close(model.inverse_transform(Z), reference.inverse_transform(Z) + mean, 1e-7)


def flip_sign(model):
    model.eigenvectors_[:, 1] *= -1


def rescale_eigenvalues(model):
    model.eigenvalues_ *= [4, 0, 1]


def drop_component(model):
    model.eigenvalues_, model.eigenvectors_ = model.eigenvalues_[1:], model.eigenvectors_[:, 1:]


def replace_eigenvectors(model):
    model.eigenvectors_ = np.random.default_rng(0).normal(size=model.eigenvectors_.shape)


@pytest.mark.parametrize(
    "edit", [flip_sign, rescale_eigenvalues, drop_component, replace_eigenvectors]
)
@pytest.mark.parametrize("kernel", ["linear", "cosine", "rbf", "poly"])
@pytest.mark.parametrize("convert", [np.asarray, np.float32, csr_array])
def test_transform_follows_edited_eigenpairs(edit, kernel, convert):
    points, queries = (np.c_[data, np.zeros((len(data), 300))] for data in (X[:40], QUERIES))
    options = {"n_components": 3, "kernel": kernel, "gamma": 0.1}
    model = KernelPCA(**options).fit(convert(points))
    reference = decomposition.KernelPCA(**options).fit(points)
    edit(model)
    edit(reference)
    actual = pickle.loads(pickle.dumps(model)).transform(convert(queries))
    assert_close(actual, reference.transform(queries), 1e-5 if convert is np.float32 else 1e-8)
    assert len(model.get_feature_names_out()) == actual.shape[1]


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_edits_apply_with_landmarks_until_the_next_fit(kernel):
    model = KernelPCA(3, kernel=kernel, n_landmarks=20).fit(X + 1e9)
    expected = model.transform(QUERIES + 1e9)
    flip_sign(model)
    drop_component(model)
    assert_close(model.transform(QUERIES + 1e9), expected[:, 1:] * [-1, 1])
    assert_array_equal(model.fit(X + 1e9).transform(QUERIES + 1e9), expected)


@pytest.mark.parametrize(
    ("eigenvalues", "message"), [([2, 1], r"shapes .* got \(2,\)"), ([2, 1, -1], "nonnegative")]
)
def test_invalid_edited_eigenvalues_raise(eigenvalues, message):
    model = KernelPCA(3).fit(X)
    model.eigenvalues_ = eigenvalues
    with pytest.raises(ValueError, match=message):
        model.transform(QUERIES)


@pytest.mark.parametrize("n_landmarks", [None, 20])
@pytest.mark.parametrize("convert", [np.asarray, np.float32, csr_array])
def test_linear_inverse_restores_mean(convert, n_landmarks):
    data = np.c_[X[:60] + 1000, np.zeros((60, 300))]
    model = KernelPCA(4, alpha=1e-6, fit_inverse_transform=True, n_landmarks=n_landmarks)
    assert_allclose(model.inverse_transform(model.fit_transform(convert(data))), data, atol=1e-3)


def test_linear_inverse_of_format_version_0_has_no_intercept():
    reference = decomposition.KernelPCA(3, fit_inverse_transform=True).fit(X[:40] + 10)
    state = vars(KernelPCA(3, fit_inverse_transform=True).fit(X[:40] + 10))
    fitted = state.pop("_state")
    state["_kernel"] = {"name": "linear", "gamma": 1, "degree": 3, "coef0": 1, "options": {}}
    state["_map"] = fitted.origin, fitted.origin_remainder, fitted.axes
    state["eigenvectors_"] = fitted.eigenvectors
    model = KernelPCA.__new__(KernelPCA)
    model.__setstate__(state | {"dual_coef_": reference.dual_coef_})
    assert_close(
        model.inverse_transform(QUERIES[:, :3]), reference.inverse_transform(QUERIES[:, :3])
    )


@pytest.mark.parametrize(("n", "n_components"), [(40, 3), (40, 12), (300, 3)])
def test_asymmetric_precomputed_kernel_matches_scikit_learn(n, n_components):
    kernel = pairwise_kernels(X[:n], metric="rbf")
    kernel += 1e-3 * np.random.default_rng(0).normal(size=(n, n))
    model = KernelPCA(n_components, kernel="precomputed")
    reference = decomposition.KernelPCA(n_components, kernel="precomputed", eigen_solver="dense")
    assert_close(model.fit_transform(kernel), reference.fit_transform(kernel))
    assert_close(model.transform(kernel[:7]), reference.transform(kernel[:7]))


@given(
    st.integers(1, 60),
    st.sampled_from(["linear", "cosine", "rbf", "poly", "sigmoid"]),
    st.none() | st.integers(1, 70),
)
def test_components_are_the_positive_spectrum(n, kernel, n_components):
    points = make_integer_matrix(n, 3, seed=n) % 3 - 1  # includes duplicate and zero rows
    model = KernelPCA(n_components, kernel=kernel).fit(points)
    matrix, vectors = double_center(pairwise_kernels(points, metric=kernel)), model.eigenvectors_
    values = np.linalg.eigvalsh(matrix)[::-1].clip(0)
    values = values[:n_components] if n_components else values[values > 1e-11]
    assert_allclose(model.eigenvalues_, values, atol=1e-10)
    assert_allclose(vectors.T @ vectors, np.eye(len(values)), atol=1e-7)
    Z = model.transform(points)
    assert_allclose(matrix @ Z, Z * values, atol=1e-7)
    assert_allclose(Z, vectors * np.sqrt(model.eigenvalues_), atol=1e-7)


@pytest.mark.parametrize(
    ("kernel", "gamma", "offset"),
    [
        ("linear", 1, 1e9),
        ("rbf", 0.1, 1e9),
        *((name, 1e-18, 0) for name in ("rbf", "poly", "sigmoid")),
        ("poly", 1, 1e6),
        ("sigmoid", 1e-13, 1e6),
        ("sigmoid", 1e-3, 100),  # saturated
    ],
)
def test_offsets_and_small_gamma_lose_no_precision(kernel, gamma, offset):
    points = X[:25] + offset
    with localcontext(prec=80):
        exact, scale = np.vectorize(Decimal)(points), Decimal(gamma)
        products = exact @ exact.T
        squared_distances = products.diagonal() + products.diagonal()[:, None] - 2 * products
        matrix = {
            "linear": lambda: products,
            "rbf": lambda: np.exp(-scale * squared_distances),
            "poly": lambda: (scale * products + 1) ** 3,
            "sigmoid": lambda: 1 - 2 / (np.exp(2 * (scale * products + 1)) + 1),
        }[kernel]()
        matrix = double_center(matrix).astype(float)
    model = KernelPCA(2, kernel=kernel, gamma=gamma)
    Z = model.fit_transform(points)
    assert_allclose(model.eigenvalues_, np.linalg.eigvalsh(matrix)[:-3:-1], rtol=1e-7)
    assert_close(matrix @ Z, Z * model.eigenvalues_, 1e-7)
    assert_close(model.transform(points), Z, 1e-7)


def test_an_indefinite_kernel_keeps_its_positive_spectrum():
    vectors = np.linalg.qr(X[:9] - X[:9].mean(axis=0)).Q
    matrix = (vectors * [4, 2, -1, -9]) @ vectors.T
    for options, values in [
        ({}, [4, 2]),
        ({"n_components": 9}, [4, 2, *[0] * 7]),
        ({"n_components": 9, "remove_zero_eig": True}, [4, 2]),
    ]:
        model = KernelPCA(kernel="precomputed", **options).fit(matrix)
        assert_allclose(model.eigenvalues_, values)
        Z = model.transform(matrix)
        assert_close(Z @ Z.T, (vectors * [4, 2, 0, 0]) @ vectors.T)


def test_rounding_of_a_float32_kernel_is_no_component():
    assert len(KernelPCA(kernel="precomputed").fit(np.float32(X @ X.T)[:99, :99]).eigenvalues_) == 4


def test_an_indefinite_inverse_solves_its_equations():
    model = KernelPCA(3, kernel="sigmoid", fit_inverse_transform=True, alpha=0.01).fit(X[:50])
    system = pairwise_kernels(model.X_transformed_fit_, metric="sigmoid", gamma=0.25)
    assert np.linalg.eigvalsh(system)[0] < -0.01
    assert_close((system + 0.01 * np.eye(50)) @ model.dual_coef_, X[:50])


def test_landmarks_give_pca_of_the_nystroem_features():
    model = KernelPCA(3, kernel="rbf", n_landmarks=40, fit_inverse_transform=True)
    Z = model.fit_transform(X)
    landmark_model = decomposition.KernelPCA(kernel="rbf").fit(model.X_fit_)
    expected = decomposition.PCA(3, svd_solver="full").fit_transform(landmark_model.transform(X))
    assert_close(Z, expected * np.sign(np.sum(Z * expected, axis=0)))
    assert_close(model.transform(X), Z)
    assert model.inverse_transform(Z).shape == X.shape


@pytest.mark.parametrize(
    ("options", "offset"),
    [({"kernel": "poly"}, 0), ({"kernel": "poly", "degree": 2}, 100), ({"gamma": 1e-4}, 1e6)],
)
def test_landmarks_that_span_the_features_are_exact(options, offset):
    options = {"kernel": "rbf", **options}
    model = KernelPCA(6, n_landmarks=100, **options).fit(X + offset)
    exact = KernelPCA(6, **options).fit(X + offset)
    assert_allclose(model.eigenvalues_, exact.eigenvalues_, rtol=1e-6)
    assert_close(model.transform(QUERIES + offset), exact.transform(QUERIES + offset), 1e-6)


@pytest.mark.parametrize("options", [{}, {"kernel": "rbf"}, {"kernel": "rbf", "n_landmarks": 3}])
def test_equal_rows_have_no_components(options):
    assert KernelPCA(**options).fit(np.ones((9, 4))).transform(QUERIES).shape == (23, 0)
    assert_array_equal(KernelPCA(2, **options).fit(np.ones((9, 4))).transform(QUERIES), 0)


@pytest.mark.parametrize("form", FORMS)
def test_input_formats(form):
    points = make_integer_matrix(30, 3)
    for kernel in "cosine", "rbf":
        model, converted = KernelPCA(2, kernel=kernel, gamma=0.01), FORMS[form](points)
        assert_close(model.fit(converted).transform(converted), model.fit_transform(points), 1e-6)


def test_fitted_state_is_independent_of_input_and_parameters():
    points = X[:50].copy()
    model = KernelPCA(2, kernel="rbf").fit(points)
    Z, points[:] = model.transform(QUERIES), 0
    stored = pickle.dumps(model.set_params(gamma=9))
    assert b"fastml." not in stored
    assert_array_equal(pickle.loads(stored).transform(QUERIES), Z)


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({"kernel": "other"}, X, "'kernel' parameter"),
        ({"kernel": "precomputed"}, X, "square"),
        ({"kernel": "precomputed"}, [[1, np.nan], [0, 1]], "NaN.*column 1, row 0"),
        ({"kernel": "precomputed", "n_landmarks": 2}, np.eye(3), "n_landmarks"),
        ({"kernel": "poly", "degree": 1.5}, X, "fractional"),
        ({"kernel": "poly", "degree": 400}, X, "infinity"),
        ({"kernel": "rbf", "n_landmarks": 9}, np.r_[X, [[0, np.inf, 0, 0]]], "column 1, row 700"),
    ],
)
def test_invalid_input_raises(options, data, message):
    model = KernelPCA(2, **options)
    with pytest.raises(ValueError, match=message):
        model.fit(data)
    assert not hasattr(model, "eigenvalues_")


def test_errors_name_the_parameter_to_change():
    with pytest.raises(MemoryError, match="n_landmarks"):
        KernelPCA(2, kernel="rbf").fit(np.zeros((10**6, 1)))
    with pytest.raises(NotFittedError, match="fit_inverse_transform"):
        KernelPCA().fit(X).inverse_transform(X)
