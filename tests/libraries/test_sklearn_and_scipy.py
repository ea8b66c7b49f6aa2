"""Both need SCIPY_ARRAY_API before SciPy is imported, so one child process makes all the calls."""

import pickle
import subprocess
import sys

import pytest

from tests.libraries.calls import Outcome
from tests.support.server import clean_environment

# Each call, with the round trips that the library spends on checking its input and on decisions.
TENSORS = {
    "PCA(3, svd_solver='full').fit_transform(X)": 1,
    "PCA(3).fit(X).transform(X)": 2,
    "PCA(3, svd_solver='full').fit_transform(X32)": 1,
    "PCA(3, svd_solver='randomized', power_iteration_normalizer='QR', random_state=0).fit_transform(X)": 1,
    "PCA(0.9, svd_solver='full').fit(X).components_": 7,
    "Ridge(solver='svd').fit(X, y).predict(X)": 6,
    "LDA().fit(X, labels).predict(X)": 18,
    "LDA().fit(X, labels).predict_proba(X)": 18,
    "MinMaxScaler().fit_transform(X)": 4,
    "MinMaxScaler().fit_transform(gaps)": 6,
    "StandardScaler().fit_transform(X)": 5,
    "metrics.mean_squared_error(X, 2 * X, multioutput='raw_values')": 2,
    "scipy.special.logsumexp(X, axis=1)": 0,
    "scipy.special.logsumexp(1000 * X, b=X * X)": 0,
    "scipy.special.softmax(X, axis=1)": 0,
    "scipy.fft.fft(X)": 0,
    "scipy.fft.fftn(X, norm='ortho')": 0,
    "scipy.fft.irfft(scipy.fft.rfft(X32, axis=0), axis=0)": 0,
    "scipy.signal.fftconvolve(y, y)": 0,
    "scipy.integrate.trapezoid(X)": 0,
    "scipy.stats.zscore(X)": 5,
    "scipy.stats.zscore(gaps, nan_policy='omit')": 11,
}
SCORES = {"metrics.r2_score(y, X[:, 5])": 5, "metrics.accuracy_score(labels, labels * labels)": 6}
DOWNLOADED_BY_SCIPY = {
    "scipy.special.erf(X)": "Tensor",
    "scipy.special.expit(X)": "Tensor",
    "scipy.special.gammaln(X)": "Tensor",
    "scipy.fft.dct(X)": "Tensor",
    "scipy.ndimage.gaussian_filter(X, 1)": "Tensor",
    "scipy.linalg.expm(X[:6])": "ndarray",
}


@pytest.fixture(scope="module")
def outcome(server, tmp_path_factory, pytestconfig):
    file = tmp_path_factory.mktemp("libraries") / "results.pickle"
    command = [sys.executable, "-W", "error", "-m", "tests.libraries.calls", server.grpc_url, file]
    subprocess.run(
        [*command, *TENSORS, *SCORES, *DOWNLOADED_BY_SCIPY],
        env=clean_environment(SCIPY_ARRAY_API="1"),
        cwd=pytestconfig.rootpath,
        check=True,
    )
    results = pickle.loads(file.read_bytes())
    return lambda call: pytest.fail(results[call]) if isinstance(results[call], str) else Outcome(*results[call])


@pytest.mark.parametrize("call", TENSORS)
def test_a_call_gives_a_tensor_with_the_values_that_it_gives_for_arrays(call, outcome):
    outcome(call).check("Tensor", TENSORS[call])


@pytest.mark.parametrize("call", SCORES)
def test_a_score_is_the_float_that_it_is_for_arrays(call, outcome):
    outcome(call).check("float", SCORES[call])


@pytest.mark.parametrize("call", DOWNLOADED_BY_SCIPY)
def test_scipy_downloads_once_for_its_compiled_functions(call, outcome):
    outcome(call).check(DOWNLOADED_BY_SCIPY[call], 1)
    assert outcome(call).round_trips == 1
