"""fastml's benchmark suite. Run ``python -m bench --help``."""
