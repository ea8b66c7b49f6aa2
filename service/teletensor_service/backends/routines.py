"""Factorizations, written once against an array module with NumPy's `linalg`: NumPy itself, or CuPy.

A routine takes the module, and that module's arrays of one floating-point dtype. It gives a tuple of results,
which the backend casts into the op's outputs.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from teletensor_proto.errors import LinAlgError

Routine: TypeAlias = Callable[..., tuple[Any, ...]]

_SINGULAR = "the matrix is singular"
_DIVERGED = "the iteration did not converge"


def _failing_with(message: str, routine: Routine) -> Routine:
    def explained(xp: Any, *operands: Any, **options: Any) -> tuple[Any, ...]:
        try:
            return routine(xp, *operands, **options)
        except np.linalg.LinAlgError:
            raise LinAlgError(message) from None

    return explained


def _iterative(routine: Routine, looked_at: Callable[[Any, Any], Any] = lambda xp, a: a) -> Routine:
    """Given NaN or infinity, libraries variously fail, return nonsense or never end."""

    def checked(xp: Any, a: Any, **options: Any) -> tuple[Any, ...]:
        if not xp.isfinite(looked_at(xp, a)).all():
            raise LinAlgError("the matrix holds NaN or infinity")
        return _failing_with(_DIVERGED, routine)(xp, a, **options)

    return checked


def _lower(xp: Any, a: Any) -> Any:
    return xp.tril(a)


def _cholesky(xp: Any, a: Any, *, upper: bool) -> tuple[Any, ...]:
    if upper:
        return (xp.linalg.cholesky(a.swapaxes(-1, -2)).swapaxes(-1, -2),)
    return (xp.linalg.cholesky(a),)


ROUTINES: dict[str, Routine] = {
    # Both operands are matrices, of one batch shape.
    "solve": _failing_with(_SINGULAR, lambda xp, a, b: (xp.linalg.solve(a, b),)),
    "inv": _failing_with(_SINGULAR, lambda xp, a: (xp.linalg.inv(a),)),
    "cholesky": _failing_with("the matrix is not positive definite", _cholesky),
    "det": lambda xp, a: (xp.linalg.det(a),),
    "slogdet": lambda xp, a: xp.linalg.slogdet(a),
    "qr": _failing_with(_DIVERGED, lambda xp, a, mode: xp.linalg.qr(a, mode)),
    "svd": _iterative(lambda xp, a, full_matrices: xp.linalg.svd(a, full_matrices)),
    "svdvals": _iterative(lambda xp, a: (xp.linalg.svd(a, compute_uv=False),)),
    "eigh": _iterative(lambda xp, a: xp.linalg.eigh(a), _lower),
    "eigvalsh": _iterative(lambda xp, a: (xp.linalg.eigvalsh(a),), _lower),
    "eig": _iterative(lambda xp, a: xp.linalg.eig(a)),
    "eigvals": _iterative(lambda xp, a: (xp.linalg.eigvals(a),)),
}
