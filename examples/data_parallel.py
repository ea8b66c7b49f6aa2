"""Train one network on all of a server's devices: each has a copy of it, and a part of the data.

    TELETENSOR_DEVICE=cpu:0,cpu:1 python examples/data_parallel.py

It starts an embedded server with those devices, unless TELETENSOR_URL names another.
"""

import copy
from typing import Any

import numpy as np

import teletensor as tt
from teletensor import nn

CLASSES = 3
HIDDEN = 64
STEPS = 60


def spirals(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Points on arms that wind around each other, and the arm of each."""
    rng = np.random.default_rng(0)
    labels, radius = rng.integers(CLASSES, size=count), rng.uniform(0.1, 1, count)
    angle = 2 * np.pi * labels / CLASSES + 4 * radius + rng.normal(0, 0.2, count)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1).astype("float32"), labels


def train(points: np.ndarray, labels: np.ndarray, devices: list[str], steps: int = STEPS) -> list[tt.Tensor]:
    """The loss at each step. No step reads a value, so none waits for an answer."""
    tt.random.seed(0)
    model = nn.Sequential(nn.Linear(2, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, CLASSES))
    replicas = [copy.deepcopy(model).to(device) for device in devices]
    optimizers = [tt.optim.AdamW(replica.parameters(), lr=0.03) for replica in replicas]
    inputs, targets = tt.shard(points, 0, devices), tt.shard(labels, 0, devices)

    losses = []
    for _ in range(steps):
        # Every device gets its work before anything moves between them, so they all compute at once.
        parts: list[list[Any]] = []
        for replica, x, y in zip(replicas, inputs.shards, targets.shards, strict=True):
            replica.zero_grad()
            # Its share of the mean over all points, which is right for shards of any size.
            loss = nn.functional.cross_entropy(replica(x), y, reduction="sum") / len(points)
            loss.backward()
            parts.append([loss.detach(), *(weight.grad for weight in replica.parameters())])

        # All get the same bits, so the replicas never drift apart.
        totals = tt.all_reduce(parts)
        for replica, optimizer, (_, *gradients) in zip(replicas, optimizers, totals, strict=True):
            for weight, gradient in zip(replica.parameters(), gradients, strict=True):
                weight.grad = gradient
            optimizer.step()
        losses.append(totals[0][0].clone())  # a view would keep all of the step's gradients alive
    return losses


def main() -> None:
    with tt.connect():
        print("training on", ", ".join(tt.devices()))
        losses = tt.read(train(*spirals(1000), tt.devices()))
    for step in (*range(0, STEPS, 10), STEPS - 1):
        print(f"step {step:2}: loss {losses[step]:.4f}")


if __name__ == "__main__":
    main()
