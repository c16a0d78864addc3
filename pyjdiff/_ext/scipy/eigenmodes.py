"""`eigsh`. Each eigenpair has the derivatives of a root of `A v = λ M v` with `v` normalised."""

import contextlib
import functools
import inspect
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import eigh_tridiagonal
from scipy.sparse import linalg

from pyjdiff._base.errors import name_of
from pyjdiff._ext.scipy.arrays import as_double, constant
from pyjdiff._ext.scipy.krylov import Forms, Settings, run_solver, solve_accurately
from pyjdiff._ext.scipy.linear_maps import LinearMap
from pyjdiff._ext.scipy.matrix_roots import as_root, computed_by
from pyjdiff._ext.scipy.operators import Operator, as_operator, restored, takes_operators
from pyjdiff._ext.scipy.traced_sparse import TracedSparse
from pyjdiff._ir.host import HostFunction, Unfinished, Unsolved
from pyjdiff._numpy.containers import holds_differentiated
from pyjdiff._numpy.elementwise import stopped
from pyjdiff._numpy.handlers import Array, Function, NoRule
from pyjdiff._transforms.solvers.callbacks import call_host

#: The group of an eigenvalue that is simple, and of one that repeats outside those computed.
#: Any other group is a positive number, which all the copies of one eigenvalue have.
SIMPLE, INCOMPLETE = 0, -1
#: Two runs give the same vector, or space of them, to within this.
_SAME_VECTOR = 1e-6
_OPERATORS = ("A", "M", "Minv", "OPinv")
_TAKES_RNG = "rng" in inspect.signature(linalg.eigsh).parameters


def _noise(size: int, seed: int) -> Any:
    return np.random.default_rng(seed).uniform(-1, 1, size)


def _times(m: Any, x: Any) -> Any:
    return x if m is None else m @ x


def _lies_in(vectors: Any, others: Any) -> bool:
    basis = np.linalg.qr(others)[0]
    left = vectors - basis @ (basis.T @ vectors)
    return bool(np.linalg.norm(left) <= _SAME_VECTOR * np.linalg.norm(vectors))


def _groups(values: Any, vectors: Any, others: Any) -> Any:
    """ARPACK may find one copy of an eigenvalue alone, but then another start gives `others`."""
    groups = np.full(len(values), INCOMPLETE)
    closest = np.argmax(abs(vectors.T @ others) / np.linalg.norm(others, axis=0), 1)
    for i, value in enumerate(values):
        copies = abs(values - value) <= 1e-10 * abs(value) + 1e-14 * np.max(abs(values))
        if np.sum(copies) == 1:
            groups[i] = SIMPLE if _lies_in(vectors[:, [i]], others[:, closest[[i]]]) else INCOMPLETE
        elif _lies_in(vectors[:, copies], others):
            groups[i] = 1 + np.argmax(copies)
    return groups


def _check_symmetric(a: Any, tolerance: float) -> None:
    x, y = (_noise(a.shape[0], seed) for seed in (0, 1))
    if not abs(x @ (image := a @ y) - y @ (a @ x)) <= tolerance * np.linalg.norm(image):
        cause = "eigsh was given a matrix that is not symmetric, so its result is no eigenpair."
        raise Unsolved(cause, "Store both triangles, as with (a + a.T) / 2.")


class _Lanczos(HostFunction):
    """The eigenvalues in SciPy's order, below their vectors, and their groups."""

    def __init__(self, forms: Forms, settings: Settings, is_differentiated: bool) -> None:
        super().__init__(name_of(linalg.eigsh), (forms, settings, is_differentiated))
        self._forms, self._settings = forms, settings
        self._is_differentiated = is_differentiated

    def run(self, op: str, params: list[Any], operands: list[Any]) -> list[Any]:
        try:
            return self._pairs(*operands)
        except linalg.ArpackError as error:
            if not self._is_differentiated:
                raise
            cause = f"eigsh did not converge, so its result has no derivative: {error}"
            raise Unfinished(cause, "Raise maxiter or ncv, or give a sigma.") from None

    def _pairs(self, v0: Any, sigma: Any, *arrays: Any) -> list[Any]:
        options = dict(
            self._settings, **dict(zip(_OPERATORS, restored(self._forms, arrays, float)))
        )
        a, m, has_vectors = options["A"], options["M"], options.get("return_eigenvectors", True)
        options["sigma"] = sigma.item() if sigma.size else None
        is_random = not v0.size and options.get("rng") is None
        options["v0"] = _noise(a.shape[0], 0) if is_random else v0 if v0.size else None
        if _TAKES_RNG and options.get("rng") is None:
            options["rng"] = 0
        solve = functools.partial(linalg.eigsh, **options)
        if not self._is_differentiated:
            values, vectors = solve() if has_vectors else (solve(), None)
            vectors = np.zeros((a.shape[0], len(values))) if vectors is None else vectors
            groups = np.full(len(values), SIMPLE)
        else:
            is_single = any(x.dtype == np.float32 for x in arrays)
            for matrix in (a,) if m is None else (a, m):
                _check_symmetric(matrix, 1e-4 if is_single else 1e-8)
            accurate = functools.partial(solve, tol=0, return_eigenvectors=True)
            values, vectors = accurate()
            _check_pairs(a, m, values, vectors)
            if not has_vectors and len(values) > 1:  # they then come in another order
                order = np.argsort(values)[np.argsort(np.argsort(solve()))]
                values, vectors = values[order], vectors[:, order]
            elif has_vectors and options.get("tol") and not is_random:
                vectors = vectors * np.where(np.sum(vectors * solve()[1], 0) < 0, -1, 1)
            groups = _groups(values, vectors, accurate(v0=_noise(a.shape[0], 1))[1])
        if is_random:  # SciPy's signs are random too, and these change least with the matrix
            vectors = vectors * np.where((1 + options["v0"]) @ vectors < 0, -1, 1)
        return [np.concatenate([vectors, values[None]]), groups]


def _check_pairs(a: Any, m: Any, values: Any, vectors: Any) -> None:
    noise = _noise(len(vectors), 0)
    sizes = np.linalg.norm(a @ noise) + abs(values) * np.linalg.norm(_times(m, noise))
    sizes = sizes * np.linalg.norm(vectors, axis=0) / np.linalg.norm(noise)
    if not np.all(
        np.linalg.norm(a @ vectors - _times(m, vectors) * values, axis=0) <= 1e-6 * sizes
    ):
        cause = "eigsh did not converge: what it gave is no eigenpair of the matrix."
        raise Unsolved(cause, "Check OPinv and Minv, and that M is positive definite.")


def _change_of_vector(f: Function, factorises: bool, a: Any, m: Any, pair: Any, b: Any) -> Any:
    """The solution of `(a - λ m) x = b` but for the direction of the eigenvector."""
    v, value = pair[:-1], pair[-1]
    dual = _times(m, v) / (v @ _times(m, v))

    def within(x: Any) -> Any:
        return x - v * (dual @ x)

    def reachable(y: Any) -> Any:
        return y - dual * (v @ y)

    def product(x: Any) -> Any:
        x = within(np.ravel(x))
        return reachable(a @ x - value * _times(m, x))

    if not (b := reachable(reachable(b))).any():
        return b
    deflated = linalg.LinearOperator(a.shape, product, dtype=float)
    methods: list[Function] = [functools.partial(run_solver, linalg.minres, deflated)]
    if factorises:  # beside the eigenvalue, as inverse iteration does
        mass = sparse.csc_array(sparse.eye_array(len(v)) if m is None else m)
        shift = value + 1e-15 * (abs(value) + abs(a).max() / abs(mass).max())
        with contextlib.suppress(RuntimeError):
            factors = linalg.splu(sparse.csc_array(sparse.csc_array(a) - shift * mass))
            methods.insert(0, lambda y, _: within(factors.solve(reachable(y))))
    return within(solve_accurately(f, deflated, b, methods))


def _check_groups(f: Function, transposed: bool, change: Any, groups: Any) -> None:
    """Of a repeated eigenvalue, only the sum of all its copies has a gradient."""
    for group in set(groups.tolist()) - {SIMPLE}:
        part = change[:, groups == group]
        is_sum = not part[:-1].any() and np.allclose(part[-1], part[-1, 0], 1e-8, 0)
        if part.any() and not (transposed and is_sum and group != INCOMPLETE):
            raise Unsolved(
                f"{name_of(f)} has no derivative here: an eigenvalue is repeated, or too close to "
                "another for its vector to be known.",
                "Break the symmetry, or use the simple eigenvalues alone. The sum of all the "
                "copies of one has a gradient in reverse mode, if they are all computed.",
            )


def _bordered(
    transposed: bool, f: Function, factorises: bool, forms: Forms, change: Any, *fixed: Any
) -> Any:
    """Solves with `[[a - λ m, -m v], [-(m v)ᵀ, 0]]`, which is symmetric, for each column."""
    pairs, groups, *arrays = fixed
    if not np.isfinite(change).all():
        return change * np.nan
    _check_groups(f, transposed, change, groups)
    (a, m), result = restored(forms, arrays, float), np.zeros_like(change)
    for i in np.flatnonzero(change.any(0)):
        v, b = pairs[:-1, i], change[:-1, i]
        mass = v @ _times(m, v)
        moved = _change_of_vector(f, factorises, a, m, pairs[:, i], b)
        result[:, i] = np.append(moved - v * change[-1, i] / mass, -(v @ b) / mass)
    return result


def as_eigenpairs(
    f: Function,
    pairs: Array,
    groups: Array,
    a: Operator,
    m: Operator,
    factorises: bool,
    is_buckling: bool = False,
) -> tuple[Array, Array]:
    """The values and the vectors, from the columns that `f` has found, with their derivatives."""
    inverse = LinearMap(f, _bordered, f, factorises, (a.form, m.form))
    arrays = [*a.arrays, *m.arrays]

    def step(start: Array, pairs: Array) -> Array:
        vectors, values = pairs[:-1], pairs[-1]
        images, weighted = a.times(vectors), m.times(vectors)
        norms = np.sum(vectors * (images / start[-1] if is_buckling else weighted), 0)
        residual = np.concatenate([images - weighted * values, -norms[None] / 2])
        return inverse.of_change(residual, start, groups, *arrays)

    pairs = as_root(stopped(pairs), arrays, lambda start: functools.partial(step, start))
    return pairs[-1].copy(), pairs[:-1].copy()


@takes_operators(linalg.eigsh)
def _eigsh(f: Function, v0: Any = None, sigma: Any = None, **options: Any) -> Any:
    given = [options.pop(name, None) for name in _OPERATORS]
    dtype, size = np.dtype(given[0].dtype), given[0].shape[0]
    if any(np.dtype(getattr(x, "dtype", float)).kind == "c" for x in given):
        raise NoRule("complex numbers")
    options = {name: np.asarray(constant(x, name)).item() for name, x in options.items()}
    if not 0 < (count := options.get("k", 6)) < size:
        raise NoRule("k outside 1 to n - 1")
    if type(options.get("rng")) not in (int, type(None)):
        raise NoRule("a generator for rng=, in place of a seed,")
    a, m, *inverses = operators = [as_operator(x, size, False, f) for x in given]
    forms, is_shifted = tuple(x.form for x in operators), sigma is not None
    is_differentiated = holds_differentiated([a.arrays, m.arrays])
    if holds_differentiated([x.arrays for x in inverses]) and not is_differentiated:
        raise NoRule("a gradient in OPinv or Minv, but none in A or M,")
    lanczos = _Lanczos(forms, tuple(options.items()), is_differentiated)
    starts = [np.empty(0) if x is None else as_double(x) for x in (v0, sigma)]
    operands = [*starts, *[x for operator in operators for x in operator.arrays]]
    pairs, groups = call_host(lanczos, operands, np.empty((size + 1, count)), np.full(count, 0))
    factorises = is_shifted and not any(form and form.program for form in forms[:2])
    is_buckling = is_shifted and options.get("mode") == "buckling"
    results = as_eigenpairs(f, pairs, groups, a, m, factorises, is_buckling)
    values, vectors = (x.astype(dtype if dtype.kind == "f" else float) for x in results)
    return (values, vectors) if options.get("return_eigenvectors", True) else values


def _tridiagonal_pairs(d: Any, e: Any, span: tuple[int, int], driver: str) -> Any:
    """The columns of the pairs, above a row that is 1 where a neighbour is the same eigenvalue."""
    values, vectors = eigh_tridiagonal(d, e, False, "i", span, lapack_driver=driver)
    below, above = (
        eigh_tridiagonal(d, e, True, "i", (i, i)) if 0 <= i < len(d) else [np.nan]
        for i in (span[0] - 1, span[1] + 1)
    )
    rounding = 64 * np.finfo(d.dtype).eps * (np.max(abs(d)) + np.max(abs(e)))
    is_close = np.diff(np.concatenate([below, values, above])) <= rounding
    return np.vstack([vectors, values, is_close[:-1] | is_close[1:]])


def of_tridiagonal(d: Array, e: Array, chosen: slice, driver: str) -> tuple[Array, Array]:
    """Some of the values and vectors of `eigh_tridiagonal`, as those of a sparse matrix."""
    span, size = (int(chosen.start), int(chosen.stop) - 1), len(d)
    found = computed_by(_tridiagonal_pairs, {"d": d, "e": e}, span=span, driver=driver)
    rows, columns = np.repeat(np.arange(size), 3), np.add.outer(np.arange(size), [-1, 0, 1]).ravel()
    entries = np.stack([np.pad(e, (1, 0)), d, np.pad(e, (0, 1))], 1).ravel()
    matrix = TracedSparse(entries[1:-1], rows[1:-1], columns[1:-1], sparse.coo_array((size, size)))
    a, m = (as_operator(x, size, False, eigh_tridiagonal) for x in (matrix, None))
    groups = np.where(found[-1] > 0, INCOMPLETE, SIMPLE)
    return as_eigenpairs(eigh_tridiagonal, found[:-1], groups, a, m, factorises=True)
