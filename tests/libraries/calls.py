"""Runs a library call, given as an expression, on arrays and on tensors.

As a program it runs those of scikit-learn and SciPy, which must be imported with SCIPY_ARRAY_API set:

    python -m tests.libraries.calls URL RESULTS_FILE EXPRESSION...
"""

import pickle
import sys
import traceback
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import teletensor as tt


def _arrays():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 6)) * np.arange(1, 7)
    y = x @ rng.normal(size=6) + rng.normal(size=200)
    gaps = x[:6, :4].copy()
    gaps[1, 2] = gaps[4, 0] = np.nan
    return {"X": x, "X32": x.astype("float32"), "y": y, "labels": np.digitize(y, [-3, 3]), "gaps": gaps}


class Outcome(NamedTuple):
    actual: Any
    expected: Any
    kind: str
    round_trips: int

    def check(self, kind, most_round_trips):
        assert self.kind == kind, self.kind
        single = kind == "float" or self.expected.dtype == np.float32  # a score of integers has the default dtype
        tolerance = 1e-4 if single else 1e-10
        np.testing.assert_allclose(self.actual, self.expected, tolerance, tolerance, strict=True)
        assert self.round_trips <= most_round_trips, f"{self.round_trips} round trips"


def run(call, names, session):
    expected = eval(call, names | _arrays())
    tensors = {name: tt.asarray(array) for name, array in _arrays().items()}
    before = session.stats().round_trips
    result = eval(call, names | tensors)
    round_trips = session.stats().round_trips - before
    return Outcome(np.asarray(result), np.asarray(expected), type(result).__name__, round_trips)


def main(url, results_file, *calls):
    import scipy
    import sklearn
    from sklearn import decomposition, discriminant_analysis, linear_model, metrics, preprocessing

    names = {
        "scipy": scipy,
        "metrics": metrics,
        "PCA": decomposition.PCA,
        "Ridge": linear_model.Ridge,
        "LDA": discriminant_analysis.LinearDiscriminantAnalysis,
        "MinMaxScaler": preprocessing.MinMaxScaler,
        "StandardScaler": preprocessing.StandardScaler,
    }
    results = {}
    with tt.connect(url) as session, sklearn.config_context(array_api_dispatch=True):
        for call in calls:
            try:
                results[call] = tuple(run(call, names, session))
            except Exception:  # which fails this call's test, and no other
                results[call] = traceback.format_exc()
    Path(results_file).write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
