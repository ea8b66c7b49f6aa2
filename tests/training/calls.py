"""Calls on `F` that PyTorch's `nn.functional` takes too, with the shapes of their operands a, b, c."""

import numpy as np

IMAGES, FILTERS = (2, 4, 7, 6), (6, 4, 3, 2)
HEADS = [(2, 2, 4, 3), (2, 2, 5, 3), (2, 2, 5, 2)]
CONSTANTS = {
    "classes": np.array([2, 0, -100, 1]),
    "pixels": np.array([[[0, 2], [1, -100]]]),
    "ids": np.array([[1, 0, 1], [3, 2, 1]]),
    "weights": np.array([0.5, 1, 2]),
    "mask": np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [1, 1, 1, 1, 1], [0, 0, 0, 0, 1]], bool),
}
CALLS = [
    *((f"F.{name}(a)", [(3, 4)]) for name in ("relu", "leaky_relu", "sigmoid", "silu", "softplus", "gelu", "tanh")),
    (
        "F.relu(a * 2, inplace=True), F.gelu(a, approximate='tanh'), F.softmax(a, dim=0), F.log_softmax(a, dim=0)",
        [(3, 4)],
    ),
    (
        "F.leaky_relu(a * 2, 0.2, True), F.silu(a * 2, True), a.flatten(1), *a.split(3, 2), *a.split([1, 1])",
        [(2, 3, 4)],
    ),
    ("F.linear(a, b, c), F.linear(a[0, 0], b)", [(2, 3, 4), (5, 4), (5,)]),
    ("F.embedding(ids, a)", [(4, 2)]),
    ("F.layer_norm(a, (4,), b, c), F.layer_norm(a, (3, 4))", [(2, 3, 4), (4,), (4,)]),
    ("F.conv2d(a, b, c), F.conv2d(a[0], b, padding='same')", [IMAGES, FILTERS, (6,)]),
    ("F.conv2d(a, b, None, (2, 3), (2, 1), (2, 1))", [IMAGES, FILTERS]),
    ("F.conv2d(a, b, padding=1, groups=2), F.conv2d(a, b[:, :, :1, :1], stride=2, groups=2)", [IMAGES, (6, 2, 3, 3)]),
    (
        "F.max_pool2d(a, 2), F.max_pool2d(a, 3, 2, 1), F.max_pool2d(a[0], (2, 3), 2, 1, 2, True), F.max_pool2d(a, 1)",
        [IMAGES],
    ),
    ("F.avg_pool2d(a, 2), F.avg_pool2d(a, 3, 2, 1, True), F.avg_pool2d(a, 3, 2, 1, True, False)", [IMAGES]),
    ("F.adaptive_avg_pool2d(a, 1), F.adaptive_avg_pool2d(a, (3, 4))", [IMAGES]),
    ("F.batch_norm(a, None, None, b, c, True), F.batch_norm(a[:, :3], weights * 1, weights * 2)", [IMAGES, (4,), (4,)]),
    ("F.scaled_dot_product_attention(a, b, c), F.scaled_dot_product_attention(a, b, c, is_causal=True)", HEADS),
    ("F.scaled_dot_product_attention(a, b, c, mask, scale=0.3)", HEADS),
    ("F.scaled_dot_product_attention(a, b, c, a[0] @ b[0].mT)", HEADS),
    *(
        (call.replace("...", f"reduction={reduction!r}"), shapes)
        for reduction in ("none", "mean", "sum")
        for call, shapes in [
            ("F.mse_loss(a, b, ...), F.l1_loss(a, b, ...)", [(3, 2), (3, 2)]),
            ("F.binary_cross_entropy_with_logits(a, b * b / 9, ...)", [(4, 3), (4, 3)]),
            ("F.binary_cross_entropy_with_logits(a, b, weights, pos_weight=weights, ...)", [(4, 3), (4, 3)]),
            ("F.cross_entropy(a, classes, ...), F.cross_entropy(a[0], classes[0], ...)", [(4, 3)]),
            ("F.cross_entropy(a, classes, weights, label_smoothing=0.1, ...)", [(4, 3)]),
            ("F.nll_loss(a, classes, ...), F.nll_loss(a, classes, weights, ...)", [(4, 3)]),
            ("F.cross_entropy(a, pixels, ...)", [(1, 3, 2, 2)]),
            ("F.cross_entropy(a, F.softmax(b, dim=1), weights, label_smoothing=0.2, ...)", [(4, 3), (4, 3)]),
        ]
    ),
]


def operands(shapes):
    return [np.random.default_rng(seed).standard_normal(shape) for seed, shape in enumerate(shapes)]


def run(call, functional, convert, *tensors):
    names = {"F": functional, **dict(zip("abc", tensors, strict=False))}
    return eval(f"[{call}]", names | {name: convert(array) for name, array in CONSTANTS.items() if name in call})
