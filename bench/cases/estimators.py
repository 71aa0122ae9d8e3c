"""Implementations of an estimator that fastml, scikit-learn and intelex name identically."""

from importlib import import_module

from bench.case import Implementation, make_fastml_implementation

SKLEARN = "scikit-learn"


def fit_model(make_model, data):
    return make_model().fit(data.X, data.y, **data.fit_options)


def make_implementations(
    module, name, *, intelex=True, peer_options=None, setup=None, call=fit_model, **options
):
    """Return implementations that time `call(make_model, data)`; by default, a complete fit.

    `options` are passed to every constructor, and `peer_options` only to the peers', to select
    their fastest settings. With `setup`, `call(setup(make_model, data), data)` is timed instead.
    """

    def build_arguments(package, **extra_options):
        def prepare_call(data):
            estimator_class = getattr(import_module(package), name)

            def make_model():
                return estimator_class(**options, **extra_options)

            return setup(make_model, data) if setup else make_model, data

        return {"call": lambda arguments: call(*arguments), "setup": prepare_call}

    peer_options = peer_options or {}
    implementations = [
        make_fastml_implementation(**build_arguments("fastml")),
        Implementation(SKLEARN, **build_arguments(f"sklearn.{module}", **peer_options)),
    ]
    if intelex:
        intelex_arguments = build_arguments(f"sklearnex.{module}", **peer_options)
        implementations.append(
            Implementation("intelex", **intelex_arguments, required_module="sklearnex")
        )
    return implementations
