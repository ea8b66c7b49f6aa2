"""What a function does to its arguments and settings is replayed, or is refused."""

import numpy as np
import pytest

import teletensor as tt

pytestmark = pytest.mark.usefixtures("current")


@pytest.fixture
def current(server):
    with tt.connect(server.grpc_url, new=True) as session:
        yield session


@pytest.mark.parametrize(
    "change",
    [
        lambda state: state.update(x=state["x"] + 1),
        lambda state: state.update(count=1),
        lambda state: state.pop("x"),
        lambda state: state["past"].append(state["x"]),
        lambda state: state["past"].reverse(),
        lambda state: state["x"].resize_((1, 2)),
    ],
)
def test_changing_a_list_or_dict_argument_is_refused(change):
    state = {"x": tt.ones(2), "count": 0, "past": [tt.ones(2), tt.zeros(2)]}
    with pytest.raises(RuntimeError, match="changes a list or dict among its arguments"):
        tt.compile(change)(state)
    assert (state["x"].tolist(), state["count"], len(state["past"])) == ([1, 1], 0, 2)


def test_a_write_reaches_a_tensor_in_a_dict_and_is_refused_for_an_array():
    @tt.compile
    def bump(state):
        state["x"] += 1

    bump(state := {"x": tt.ones(1)})
    assert state["x"].item() == 2
    with pytest.raises(RuntimeError, match="writes to an array"):
        bump({"x": np.ones(1, np.float32)})


@pytest.mark.parametrize("rate", [0.5, 1.0, np.float64(0.5)], ids=["another", "the same", "numpy"])
def test_a_learning_rate_is_set_outside_or_written_into_a_tensor(rate):
    weight = tt.asarray(0.0, requires_grad=True)
    optimizer = tt.optim.SGD([weight], 1.0)
    (group,) = optimizer.param_groups

    def step(set_rate, rate):
        set_rate(rate)
        weight.backward()
        optimizer.step()
        optimizer.zero_grad()

    step = tt.compile(step)
    for set_rate in (lambda rate: group.__setitem__("lr", rate), lambda rate: group.update(lr=rate)):
        with pytest.raises(RuntimeError, match="sets the learning rate"):
            step(set_rate, rate)
    group["lr"] = rate
    step(id, 0)
    group["lr"] = tt.asarray(0.0)
    for _ in range(2):
        step(group["lr"].copy_, rate)
    assert weight.item() == -3 * rate


def test_grad_is_right_for_arguments_that_are_one_tensor_or_also_captured():
    weight, other = (tt.asarray([value], requires_grad=True) for value in (2.0, 3.0))
    view, square = weight[:], weight * weight
    for function in (
        lambda x, y: tt.grad((x * y).sum(), x)[0],
        lambda x, y: tt.grad((x * weight).sum(), x)[0],
        lambda x, y: tt.grad((x * weight).sum(), weight)[0],
        lambda x, y: tt.grad((x * view).sum(), x)[0],
        lambda x, y: tt.grad((x * square).sum(), x, retain_graph=True)[0],
    ):
        compiled = tt.compile(function)
        for pair in ((weight, weight), (other, weight), (other, other), (weight, other)):
            assert compiled(*pair).item() == function(*pair).item()


def test_an_argument_that_is_made_a_leaf_inside_is_one_afterwards():
    slope = tt.compile(lambda x, y: tt.grad((x.requires_grad_() * y).sum(), x)[0])
    for _ in range(2):
        x, y = tt.asarray(2.0), tt.asarray(3.0)
        assert (slope(x, y).item(), x.requires_grad, y.requires_grad) == (3, True, False)
    assert slope(y, y).item() == 6


@pytest.mark.parametrize("offset", [None, 0, 1])
def test_the_offset_of_as_strided_counts_from_the_start_of_the_arguments_storage(offset):
    def window(x):
        return tt.as_strided(x, 2, 1, offset) + 0

    compiled, data = tt.compile(window), tt.arange(10)
    for x in (data[4:8], data[:4], data[2:6]):
        assert compiled(x).tolist() == window(x).tolist()


@pytest.mark.parametrize(
    "change",
    [lambda: tt.no_grad().__enter__(), lambda: tt.autocast(tt.float16).__enter__(), lambda: tt.set_default_dtype("f8")],
)
def test_a_mode_that_is_left_changed_is_refused_and_put_back(change):
    with pytest.raises(RuntimeError, match="use a with block"):
        tt.compile(change)()
    x = tt.asarray([[1.0]], requires_grad=True)
    assert ((x @ x).dtype, (x @ x).requires_grad) == (tt.float32, True)


@pytest.mark.parametrize("select", [lambda x, pos: x[x > pos], lambda x, pos: x[:pos]])
def test_a_shape_that_depends_on_data_shows_the_mask_to_use(select):
    with pytest.raises(RuntimeError, match=r"tt\.arange\(len\(cache\)\) <= pos"):
        tt.compile(select)(tt.arange(4), tt.asarray(2))
