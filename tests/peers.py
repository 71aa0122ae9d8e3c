"""The scikit-learn class of each estimator that has one."""

from importlib import import_module

MODULES = {
    "cluster": ["KMeans"],
    "cross_decomposition": ["CCA", "PLSRegression"],
    "decomposition": ["PCA", "KernelPCA", "FastICA", "FactorAnalysis", "TruncatedSVD"],
    "discriminant_analysis": ["LinearDiscriminantAnalysis"],
    "feature_selection": ["SequentialFeatureSelector"],
    "linear_model": [
        "GammaRegressor",
        "HuberRegressor",
        "QuantileRegressor",
        "LogisticRegression",
        "PoissonRegressor",
        "TweedieRegressor",
        "LinearRegression",
        "Ridge",
        "RidgeCV",
        "SGDRegressor",
    ],
    "manifold": [
        "ClassicalMDS",
        "MDS",
        "Isomap",
        "LocallyLinearEmbedding",
        "SpectralEmbedding",
        "TSNE",
    ],
    "preprocessing": ["StandardScaler"],
}
PEERS = {
    name: getattr(import_module(f"sklearn.{module}"), name)
    for module, names in MODULES.items()
    for name in names
}
