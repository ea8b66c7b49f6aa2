"""The same layers, weights and steps in PyTorch."""

import numpy as np
import pytest

import teletensor as tt
from tests.training.calls import CALLS, operands, run

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("device_session")]


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("call", "shapes"), CALLS, ids=[call for call, _ in CALLS])
@pytest.mark.parametrize("with_ties", [False, True])
def test_a_function_and_its_gradients_are_pytorchs(call, shapes, with_ties, torch):
    outcomes = []
    for library in (tt, torch):
        arrays = map(np.round, operands(shapes)) if with_ties else operands(shapes)
        tensors = [library.asarray(array, requires_grad=True) for array in arrays]
        results = run(call, library.nn.functional, library.asarray, *tensors)
        sum(library.sin(result).sum() for result in results).backward()
        outcomes.append([np.asarray(each.detach()) for each in (*results, *(x.grad for x in tensors))])
    for ours, theirs in zip(*outcomes, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-10, strict=True)


def transformer(library):
    nn, functional = library.nn, library.nn.functional

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.mix, self.out = nn.LayerNorm(32), nn.Linear(32, 96, bias=False), nn.Linear(32, 32)
            self.mlp = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

        def forward(self, x):
            heads = self.mix(self.norm(x)).reshape(*x.shape[:2], 3, 4, 8).swapaxes(1, 3)
            attended = functional.scaled_dot_product_attention(*(heads[:, :, at] for at in range(3)), is_causal=True)
            x = x + self.out(attended.swapaxes(1, 2).reshape(x.shape))
            return x + self.mlp(x)

    model = nn.Sequential(nn.Embedding(50, 32), Block(), Block(), nn.Linear(32, 50, bias=False), nn.Flatten(0, 1))
    model[3].weight = model[0].weight
    ids = np.random.default_rng(0).integers(50, size=(20, 4, 13))
    return model, [(each[:, :-1], each[:, 1:].reshape(-1)) for each in ids]


def cnn(library):
    nn, rng = library.nn, np.random.default_rng(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(8, 16, 3, 2, 1), nn.SiLU(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(64, 5)),
    )
    return model, [(rng.standard_normal((8, 3, 16, 16), np.float32), rng.integers(5, size=8)) for _ in range(20)]


def losses_of(library, model, optimizer, batches):
    losses = []
    for step, (x, y) in enumerate(batches):
        optimizer.param_groups[0]["lr"] = 3e-3 / (1 + step / 10)
        loss = library.nn.CrossEntropyLoss()(model(library.asarray(x)), library.asarray(y))
        optimizer.zero_grad()
        loss.backward()
        library.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("build", [transformer, cnn])
@pytest.mark.parametrize(
    ("name", "settings"),
    [("AdamW", {}), ("Adam", {"weight_decay": 0.1}), ("SGD", {"momentum": 0.9, "weight_decay": 0.1})],
)
def test_twenty_steps_give_pytorchs_losses_from_its_checkpoint(build, name, settings, torch, tmp_path):
    (theirs, batches), (ours, _) = build(torch), build(tt)
    torch.save(theirs.state_dict(), tmp_path / "model.pt")
    ours.load_state_dict(tt.load(tmp_path / "model.pt"))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert [name for name, _ in ours.named_parameters()] == [name for name, _ in theirs.named_parameters()]
    runs = [
        (each, model, getattr(each.optim, name)(model.parameters(), **settings))
        for each, model in ((tt, ours), (torch, theirs))
    ]
    np.testing.assert_allclose(*(losses_of(*each, batches) for each in runs), atol=1e-4, rtol=0)
    for key, value in theirs.state_dict().items():
        tt.testing.assert_close(ours.state_dict()[key], value.numpy(), atol=1e-4)

    resumed = getattr(tt.optim, name)(ours.parameters())
    resumed.load_state_dict(runs[1][2].state_dict())
    again = losses_of(tt, ours, resumed, batches[:3]), losses_of(*runs[1], batches[:3])
    np.testing.assert_allclose(*again, atol=1e-4, rtol=0)
    x = batches[0][0]
    tt.testing.assert_close(ours.eval()(tt.asarray(x)), theirs.eval()(torch.asarray(x)).detach().numpy())
