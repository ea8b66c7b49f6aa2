"""A published method serves its own instance, as that is now."""

import pytest

import teletensor as tt
from tests.api.callers import HttpCaller


class Model(tt.nn.Module):
    def __init__(self, factor):
        self.weight = tt.nn.Parameter(tt.asarray(float(factor)))

    @tt.compile
    def forward(self, x):
        return x * self.weight + self.training, "dropped", x


@pytest.fixture
def served(server):
    """Publishes a function, and gives its outputs for an input of one element."""
    caller = HttpCaller(server)
    with tt.connect(server.grpc_url, new=True) as session, caller.connection:

        def served(function):
            function.publish("method")
            outputs = caller.post("/v1/programs/method", {"inputs": {"x": [1]}})["outputs"]
            session.unpublish("method")
            return {name: value["data"][0] for name, value in outputs.items()}

        yield served


def test_each_instance_publishes_its_own_weights(served):
    first, second, never_called = (Model(factor).eval() for factor in (2, 3, 4))
    for model in (first, second):
        model(tt.ones(1))
    assert [served(model.forward) for model in (first, second)] == [{"0": 2, "2": 1}, {"0": 3, "2": 1}]
    with pytest.raises(RuntimeError, match="call the function first"):
        served(never_called.forward)


def test_a_function_that_was_given_several_models_is_refused(served):
    apply, models = tt.compile(lambda model, x: model(x)), [Model(2), Model(3)]
    for size, model in enumerate(models, 1):
        apply(model, tt.ones(size))
    with pytest.raises(RuntimeError, match="several models"):
        served(apply)


def test_after_eval_it_publishes_only_what_was_recorded_since(served):
    model = Model(2)
    model(tt.ones(1))
    model.eval()
    with pytest.raises(RuntimeError, match=r"Model\.training has changed.*call it again"):
        served(model.forward)
    model(tt.ones(1))
    assert served(model.forward)["0"] == 2
