"""Train a small neural network on handwritten digits, with every tensor op running on the server.

    python examples/digits.py

It starts an embedded server, unless TELETENSOR_URL names another.
"""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import teletensor as tt
from teletensor import nn

CLASSES = 10
HIDDEN = 64
STEPS = 200


def train(images: tt.Tensor, labels: tt.Tensor) -> nn.Module:
    """Nothing here reads a value, so nothing waits for an answer."""
    model = nn.Sequential(nn.Linear(images.shape[1], HIDDEN), nn.ReLU(), nn.Dropout(0.2), nn.Linear(HIDDEN, CLASSES))
    optimizer = tt.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(STEPS):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return model.eval()


def main() -> None:
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype("float32")
    parts = train_test_split(images, labels, test_size=0.25, stratify=labels, random_state=0)

    with tt.connect() as session:
        train_images, test_images, train_labels, test_labels = map(tt.asarray, parts)
        tt.random.seed(0)
        model = train(train_images, train_labels)
        predictions = tt.argmax(model(test_images), axis=1)
        accuracy = tt.mean(predictions == test_labels).item()
        stats = session.stats()

    print(f"held-out accuracy: {accuracy:.1%} on {len(test_images)} images")
    print(f"ops sent: {stats.ops}")
    print(f"round trips: {stats.round_trips}")


if __name__ == "__main__":
    main()
