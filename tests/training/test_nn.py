"""Layers, losses and modules, as far as they can be checked without PyTorch."""

import copy

import numpy as np
import pytest

import teletensor as tt
from teletensor import nn
from teletensor.nn import functional as F
from tests.training.calls import CALLS, operands, run
from tests.training.gradients import check_gradients

pytestmark = pytest.mark.usefixtures("device_session")


@pytest.mark.parametrize(("call", "shapes"), CALLS, ids=[call for call, _ in CALLS])
@pytest.mark.slow
def test_a_functions_gradients_agree_with_finite_differences(call, shapes):
    check_gradients(lambda *tensors: run(call, F, tt.asarray, *tensors), operands(shapes))


def test_huge_logits_and_a_fully_masked_row_stay_finite():
    logits = tt.asarray([[1e4, -1e4], [1e4, -np.inf]], requires_grad=True)
    losses = F.cross_entropy(logits, [1, 0], reduction="none")
    losses.sum().backward()
    assert (losses.tolist(), logits.grad.tolist()) == ([2e4, 0], [[1, -1], [0, 0]])
    assert F.binary_cross_entropy_with_logits(logits[0], [0, 0], reduction="none").tolist() == [1e4, 0]
    x = tt.ones((2, 3), requires_grad=True)
    for mask in ([[True, False], [False, False]], [[0, -np.inf], [-np.inf, -np.inf]]):
        attended = F.scaled_dot_product_attention(x, x, x, tt.asarray(mask))
        assert attended.tolist() == tt.grad(attended.sum(), x)[0].tolist() == [[1, 1, 1], [0, 0, 0]]


@pytest.mark.parametrize("bad", [3, -1])
def test_a_class_out_of_range_is_an_error(bad):
    with pytest.raises(IndexError, match=f"index {bad} is out of range for an axis of length 3"):
        F.cross_entropy(tt.zeros((1, 3)), [bad]).item()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            "F.mse_loss(tt.ones((3, 1)), tt.ones(3))",
            r"mse_loss: the input has shape \(3, 1\), but the target has \(3,\)",
        ),
        ("F.cross_entropy(tt.ones((2, 5, 9)), tt.ones((2, 5), dtype=int))", "the classes are along axis 1"),
        ("F.cross_entropy(tt.ones((2, 5)), tt.ones(2))", "class indices must be integers"),
        ("F.l1_loss(x, x, reduction='average')", "expected 'mean' or 'sum' or 'none'"),
        ("nn.Linear(3, 2)(x)", r"linear: an input of shape \(1, 2, 4, 4\) does not fit a weight of shape \(2, 3\)"),
        ("nn.Conv2d(3, 2, 3)(x)", "conv2d: a weight of shape .* does not fit"),
        ("nn.Conv2d(2, 2, 5)(x)", "does not fit an image of size"),
        ("nn.Conv2d(2, 2, 3, 2, 'same')(x)", "needs a stride of 1"),
        ("nn.MaxPool2d(2, 0)(x)", "stride is one or two integers of at least 1"),
        ("nn.BatchNorm2d(3)(x)", "does not have the 3 channels"),
        ("nn.BatchNorm2d(2)(x[..., :1, :1])", "more than one value for each channel"),
        ("nn.LogSoftmax()(x)", "log_softmax: needs a dim for shape"),
        ("x.split([1, 1], 2)", "cannot split an axis of length 4"),
        ("nn.ReLU().load_state_dict('model.pt')", "takes a dict, such as tt.load"),
        ("nn.Dropout(2)(x)", "p must be from 0 to 1"),
        ("F.scaled_dot_product_attention(x, x, x, tt.ones(4, dtype=int))", "mask == 1"),
        ("nn.Sequential([nn.ReLU()])", "holds modules"),
        ("setattr(nn.Linear(1, 1), 'weight', x)", "wrap it in Parameter"),
        ("tt.autocast('cuda')", "takes tt.float16 or tt.bfloat16, and no device"),
    ],
)
def test_a_mistake_is_named_at_the_call(call, message):
    with pytest.raises(tt.TeletensorError, match=message):
        eval(call, {"tt": tt, "nn": nn, "F": F, "x": tt.ones((1, 2, 4, 4))})


def test_dropout_keeps_the_mean_follows_the_seed_and_rests_in_evaluation():
    layer, x = nn.Dropout(0.25), tt.ones(100_000, requires_grad=True)
    tt.random.seed(0)
    y = layer(x)
    y.sum().backward()
    assert (y == 0).mean().item() == pytest.approx(0.25, abs=0.01) and y.mean().item() == pytest.approx(1, abs=0.01)
    tt.random.seed(0)
    assert tt.array_equal(x.grad, y) and tt.array_equal(layer(x), y)
    assert layer.eval()(x) is x and not F.dropout(x, 1).any().item()


def test_the_padding_row_of_an_embedding_is_not_trained():
    table = nn.Embedding(3, 1, padding_idx=-1)
    table(tt.asarray([0, 2, 0])).sum().backward()
    assert (table.weight.item(2, 0), table.weight.grad.tolist()) == (0, [[2], [0], [0]])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3, 2)
        self.blocks = nn.ModuleList([nn.Sequential(nn.BatchNorm2d(2), nn.Dropout())])
        self.parts = nn.ModuleDict({"head": nn.Linear(2, 3, bias=False)})
        self.parts["head"].weight = self.table.weight
        self.register_buffer("positions", tt.arange(3), persistent=False)


def test_a_module_finds_its_parameters_and_lists_a_tied_one_once():
    model = Model()
    assert [name for name, _ in model.named_parameters()] == ["table.weight", "blocks.0.0.weight", "blocks.0.0.bias"]
    assert (
        len(model.state_dict()) == 7 and "parts.head.weight" in model.state_dict() and len(list(model.buffers())) == 4
    )
    assert model.parts["head"].weight in set(model.parameters())
    assert model.eval() is model and not any(each.training for each in model.modules())
    assert model.train().blocks[-1][1].training and "(0): BatchNorm2d(num_features=2" in repr(model)
    assert not any(each.requires_grad for each in model.requires_grad_(False).parameters())


def test_a_state_dict_loads_whole_or_not_at_all(tmp_path):
    model, other = Model(), Model()
    tt.save(tmp_path / "model.safetensors", other.state_dict())
    state, before = tt.load(tmp_path / "model.safetensors"), model.table.weight.tolist()
    for change, message in [
        ({"blocks.0.0.bias": tt.ones(3)}, r"'blocks.0.0.bias' has shape \(3,\), not \(2,\)"),
        ({"extra": tt.ones(1)}, "unexpected keys 'extra'"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            model.load_state_dict(state | change)
    with pytest.raises(RuntimeError, match=r"missing keys 'table.weight'"):
        model.load_state_dict({})
    assert model.table.weight.tolist() == before
    del state["parts.head.weight"]
    assert model.load_state_dict(tt.read(state)) == ([], [])
    assert model.parts["head"].weight.tolist() == other.table.weight.tolist()
    assert model.load_state_dict({"extra": 1}, strict=False).unexpected_keys == ["extra"]


def test_a_deep_copy_is_independent_and_keeps_its_ties():
    model = Model()
    twin = copy.deepcopy(model)
    assert twin.table.weight is twin.parts["head"].weight and len(list(twin.parameters())) == 3
    twin.state_dict()["table.weight"].copy_(0)
    assert model.table.weight.any().item() and not twin.table.weight.any().item()


def test_moving_a_module_keeps_its_parameters_so_its_optimizer_goes_on(two_cpus_server):
    with tt.connect(two_cpus_server.grpc_url, new=True) as session:
        model = Model()
        optimizer = tt.optim.Adam(model.parameters(), 0.1)
        start = model.table.weight.detach().clone()
        for place in [("cpu:0",), ("cpu:1", tt.float64), (tt.float32,)]:
            model.to(*place).zero_grad()
            model.table.weight.sum().backward()
            optimizer.step()
        assert {each.device for each in (*model.parameters(), *model.buffers())} == {"cpu:1"}
        assert model.positions.dtype == tt.int64
        tt.testing.assert_close(model.table.weight, start - 0.3)
        session.sync()


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_autocast_multiplies_in_half_precision_and_nests(half):
    # Not ReLU, whose gradient jumps where rounding takes a value across zero.
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.GELU(), nn.Flatten(), nn.Linear(8, 3))
    x, classes = tt.asarray(operands([(4, 1, 4, 4)])[0], dtype=tt.float32), tt.asarray([0, 1, 2, 0])
    with tt.autocast(half):
        logits = model(x)
        loss = F.cross_entropy(logits, classes)
        assert (logits.dtype, model[0](x).dtype, F.scaled_dot_product_attention(x, x, x).dtype) == (np.dtype(half),) * 3
        assert (loss.dtype, tt.softmax(logits).dtype, logits.sum().dtype) == (tt.float32,) * 3
        assert (x.astype(tt.float64) @ x.astype(tt.float64)).dtype == tt.float64
        with tt.autocast(half, enabled=False):
            assert (x @ x).dtype == tt.float32
        assert (x @ x).dtype == half
    exact = F.cross_entropy(model(x), classes)
    assert (x @ x).dtype == tt.float32
    for mixed, full in zip(*(tt.grad(each, list(model.parameters())) for each in (loss, exact)), strict=True):
        assert mixed.dtype == tt.float32
        tt.testing.assert_close(mixed, full, atol=0.03)


def test_half_precision_attention_does_not_overflow():
    x = tt.full((1, 2, 64), 100, dtype=tt.float16)
    assert tt.array_equal(F.scaled_dot_product_attention(x, x, x), x)
