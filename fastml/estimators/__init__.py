"""scikit-learn estimators: each checks its input, calls one function and stores the result."""
