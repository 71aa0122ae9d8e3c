"""`patch_sklearn`: proxies of scikit-learn's names that run fastml where it supports the call."""
