"""A change in Python between two calls gives the result that the function itself would give."""

import copy
import dataclasses
import functools
import gc
import types
import weakref

import pytest

import teletensor as tt
from teletensor import nn

pytestmark = pytest.mark.usefixtures("current")


@pytest.fixture
def current(server):
    with tt.connect(server.grpc_url, new=True) as session:
        yield session


class Scale(nn.Module):
    def __init__(self, factor):
        self.weight = nn.Parameter(tt.asarray(float(factor)))

    def forward(self, x):
        return x * self.weight


class Model(nn.Module):
    def __init__(self):
        self.layers, self.tied, self.offsets = nn.ModuleList([Scale(2)]), Scale(3), [tt.asarray(0.0)]

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x * self.tied.weight + self.offsets[0] + self.training

    @tt.compile
    def compiled(self, x):
        return self.forward(x)


def assert_follows(compiled, plain, changes):
    """Each change alters the result, and costs one recording."""
    x, seen = tt.asarray(1.0), []
    for change in (lambda: None, *changes):
        change()
        seen.append(plain(x).item())
        assert [compiled(x).item() for _ in range(2)] == seen[-1:] * 2
    assert len(set(seen)) == len(seen)
    assert getattr(compiled, "recordings", len(seen)) == len(seen)


@pytest.mark.parametrize(
    "compiled",
    [
        tt.compile,
        lambda model: model.compiled,
        lambda model: tt.compile(model.forward),
        lambda model: tt.compile(lambda x: model.forward(x)),
        lambda model: tt.compile(functools.partial(Model.forward, model)),
        lambda model: functools.partial(tt.compile(Model.forward), model),
        lambda model: tt.compile(tt.no_grad(model.forward)),
    ],
    ids=["module", "decorated", "method", "closure", "partial", "argument", "wrapped"],
)
def test_any_change_in_a_modules_tree_is_followed(compiled):
    model = Model()
    changes = (
        model.eval,
        lambda: model.layers.append(Scale(5)),
        lambda: setattr(model.tied, "weight", nn.Parameter(tt.asarray(7.0))),
        lambda: model.offsets.insert(0, tt.asarray(0.5)),
        lambda: delattr(model.layers, "0"),
    )
    assert_follows(compiled(model), model, changes)


MODEL = FACTOR = None


def scaled_by_globals(x):
    return MODEL(x) * FACTOR


def test_rebinding_a_global_is_followed_also_in_a_function_that_it_calls(monkeypatch):
    def bind(**names):
        for name, value in names.items():
            monkeypatch.setitem(globals(), name, value)

    first, ten = Scale(2), tt.asarray(10.0)
    bind(MODEL=first, FACTOR=ten)
    changes = (lambda: bind(MODEL=Scale(3)), lambda: bind(FACTOR=tt.asarray(100.0)), lambda: bind(FACTOR=0.5))
    assert_follows(tt.compile(lambda x: scaled_by_globals(x)), scaled_by_globals, changes)


def test_rebinding_a_model_and_its_optimizer_trains_the_new_ones_and_frees_the_old():
    @tt.compile
    def step(x):
        model(x).backward()
        optimizer.step()
        optimizer.zero_grad()

    models, x = [], tt.asarray(1.0)
    for rate in (1, 2, 3):
        models.append(model := Scale(0))
        optimizer = tt.optim.SGD(model.parameters(), rate)
        step(x)
    earlier, optimizer = optimizer, tt.optim.SGD(model.parameters(), 10)
    step(x)
    assert [each.weight.item() for each in models] == [-1, -2, -13]
    weights = [weakref.ref(each.weight) for each in models]
    del models, earlier
    model = Scale(0)
    optimizer = tt.optim.SGD(model.parameters(), 1)
    step(x)
    assert all(each() is None for each in weights)


@dataclasses.dataclass(eq=False, slots=True)
class Settings:
    factor: float
    table: dict
    step: int = 0

    @property
    def bias(self):
        return self.table["bias"]


def test_the_attributes_of_an_object_argument_are_followed():
    settings = Settings(2, {"bias": tt.asarray(1.0)})

    def function(settings, x):
        return x * settings.factor + settings.bias

    changes = (lambda: setattr(settings, "factor", 3), lambda: settings.table.update(bias=tt.asarray(5.0)))
    assert_follows(functools.partial(tt.compile(function), settings), functools.partial(function, settings), changes)


def test_what_the_function_does_not_name_may_change_freely():
    model = Scale(0)
    run = types.SimpleNamespace(step=0, state={"step": 0, "optimizer": tt.optim.SGD(model.parameters(), 1)}, log=[])

    @tt.compile
    def step(x):
        run.log.append("recorded")
        model(x).backward()
        for group in run.state["optimizer"].param_groups:
            nn.utils.clip_grad_norm_(group["params"], 10)
        run.state["optimizer"].step()
        model.zero_grad()

    for number in range(1, 4):
        run.step = run.state["step"] = run.state["optimizer"].param_groups[0]["lr"] = number
        model.train()
        step(tt.asarray(1.0))
    assert (model.weight.item(), run.log) == (-6, ["recorded"])


def test_a_function_that_changes_python_state_runs_again():
    model, pair = Model(), [tt.asarray(1.0), tt.asarray(2.0)]

    @tt.compile
    def evaluate(x):
        pair.reverse()
        return model.eval()(x) * pair[0]

    results = []
    for _ in range(4):
        model.train()
        results.append((evaluate(tt.asarray(1.0)).item(), model.training))
    assert results == [(12, False), (6, False)] * 2


def test_freezing_a_parameter_inside_takes_effect_as_without_compiling():
    model = Scale(1)

    @tt.compile
    def step(x):
        (model(x) * x).backward()
        model.requires_grad_(False)

    for is_first in (True, False, False):
        model.zero_grad()
        step(tt.asarray(1.0, requires_grad=True))
        assert (model.weight.grad is not None) == is_first


def test_batch_norm_and_modules_made_inside_are_recorded_once():
    layers = [nn.Sequential(nn.BatchNorm2d(2), nn.ReLU()) for _ in range(2)]
    compiled = tt.compile(lambda x: nn.ReLU()(layers[0][:1](x)))
    for _ in range(3):
        x = tt.random.normal(size=(3, 2, 2, 2))
        assert compiled(x).tolist() == layers[1](x).tolist()
    first, second = ([x.tolist() for x in each.state_dict().values()] for each in layers)
    assert (first, first[-1], compiled.recordings) == (second, 3, 1)


def test_repeated_recordings_warn_once_with_their_cause():
    by_variable, by_argument, x = tt.compile(lambda x: x + number), tt.compile(tt.add), tt.asarray(0)
    with pytest.warns(RuntimeWarning) as caught:
        for number in range(70):
            assert by_variable(x).item() == by_argument(x, number).item() == number
    first, second = caught
    assert "number keeps changing" in str(first.message)
    assert "its arguments" in str(second.message)
    assert first.filename == __file__


def test_each_instance_and_each_copy_has_its_own_recordings_which_do_not_keep_it():
    model, x = Model(), tt.asarray(1.0)
    model.tied.forward = tt.compile(model.tied.forward)
    assert (model.compiled(x).item(), model.tied(x).item()) == (7, 3)
    other = copy.deepcopy(model)
    other.tied.load_state_dict({"weight": 5.0})
    assert (other.compiled(x).item(), other.tied(x).item()) == (11, 5)
    assert (model.compiled.recordings, other.compiled.recordings) == (1, 1)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_a_compiled_module_does_not_pass_for_a_module():
    model = Model()
    with pytest.raises(TypeError, match=r"tt\.compile\(block\.forward\)"):
        model.tied = tt.compile(model.tied)
    with pytest.raises(AttributeError, match="keep the module that was compiled, and use its parameters"):
        tt.compile(model).parameters()
    assert "tied.weight" in model.state_dict()
