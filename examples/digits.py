"""Train a softmax classifier on handwritten digits, with every tensor op running on the server.

    python examples/digits.py

It starts an embedded server, unless TELETENSOR_URL names another.
"""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import teletensor as tt

CLASSES = 10
STEPS = 500
LEARNING_RATE = 1.0


def train(images: tt.Tensor, labels: tt.Tensor) -> tuple[tt.Tensor, tt.Tensor]:
    """Gradient descent on the cross-entropy. Nothing here reads a value, so nothing waits for an answer."""
    count, pixels = images.shape
    targets = tt.astype(labels[:, None] == tt.arange(CLASSES), tt.float32)
    weights, bias = tt.zeros((pixels, CLASSES)), tt.zeros(CLASSES)
    for _ in range(STEPS):
        error = (tt.softmax(images @ weights + bias) - targets) / count
        weights -= LEARNING_RATE * (images.T @ error)
        bias -= LEARNING_RATE * tt.sum(error, axis=0)
    return weights, bias


def main() -> None:
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype("float32")
    parts = train_test_split(images, labels, test_size=0.25, stratify=labels, random_state=0)

    with tt.connect() as session:
        train_images, test_images, train_labels, test_labels = map(tt.asarray, parts)
        weights, bias = train(train_images, train_labels)
        predictions = tt.argmax(test_images @ weights + bias, axis=1)
        accuracy = tt.mean(predictions == test_labels).item()
        stats = session.stats()

    print(f"held-out accuracy: {accuracy:.1%} on {len(test_images)} images")
    print(f"ops sent: {stats.ops}")
    print(f"round trips: {stats.round_trips}")


if __name__ == "__main__":
    main()
