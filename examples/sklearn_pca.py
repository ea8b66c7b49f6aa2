"""Run scikit-learn's PCA and a classifier, unchanged, on tensors that live on the server.

    python examples/sklearn_pca.py

It starts an embedded server, unless TELETENSOR_URL names another.
"""

import os

# scikit-learn needs this of SciPy, which reads it once, on import.
os.environ["SCIPY_ARRAY_API"] = "1"

import sklearn
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import accuracy_score
from sklearn.model_selection import train_test_split

import teletensor as tt

COMPONENTS = 30


def main() -> None:
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split(images, labels, test_size=0.25, stratify=labels, random_state=0)

    with tt.connect() as session, sklearn.config_context(array_api_dispatch=True):
        train_images, test_images, train_labels, test_labels = map(tt.asarray, parts)

        pca = PCA(COMPONENTS, svd_solver="full")
        reduced = pca.fit_transform(train_images)
        print(f"components: a {type(pca.components_).__name__} of shape {pca.components_.shape} on {reduced.device}")
        print(f"round trips for PCA: {session.stats().round_trips}")
        print(f"variance explained: {pca.explained_variance_ratio_.sum():.1%}")

        classifier = LinearDiscriminantAnalysis().fit(reduced, train_labels)
        accuracy = accuracy_score(test_labels, classifier.predict(pca.transform(test_images)))
        print(f"held-out accuracy: {accuracy:.1%} on {len(test_images)} images")
        print(f"round trips in all: {session.stats().round_trips}")


if __name__ == "__main__":
    main()
