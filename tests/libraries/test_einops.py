import einops.array_api
import pytest

from tests.libraries.calls import run

CALLS = [
    "rearrange(X, '(a b) c -> c b a', a=4)",
    "rearrange([X, 2 * X], 'k a c -> a (k c)')",
    *(f"reduce(X, '(a b) c -> b c', {how!r}, a=4)" for how in ("mean", "sum", "max", "min", "prod")),
    "repeat(X, 'a c -> a k c', k=2)",
    "pack([X, y], 'a *')[0]",
    "unpack(X, [[2], [2, 2]], 'a *')[1]",
]


@pytest.mark.parametrize("call", CALLS)
def test_a_pattern_runs_on_the_server_without_waiting(call, session):
    run(call, vars(einops.array_api), session).check("Tensor", 0)
