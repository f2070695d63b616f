"""Gradient codes: assignments, encodings, the least-squares decoder and its error bounds.

After Munim and Ramamoorthy (arXiv 2603.22514). The formulas are a reconstruction.

An assignment A (k x n) marks the data subsets that each worker holds. An encoder B (mk x n) gives
worker j's weight for chunk u of subset i's gradient in row uk + i.
"""

from dataclasses import dataclass
from itertools import combinations
from math import isqrt
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from traces.graph import TraceError

Matrix = NDArray[np.floating]

RANK_CUTOFF = 1e-10
DIFFERENCE_SETS = {
    3: (0, 1),
    4: (0, 1, 2),
    7: (0, 1, 3),
    11: (1, 3, 4, 5, 9),
    13: (0, 1, 3, 9),
    15: (0, 1, 2, 4, 5, 8, 10),
    21: (0, 1, 4, 14, 16),
    31: (0, 1, 3, 8, 12, 18),
    57: (0, 1, 3, 13, 32, 36, 43, 52),
    91: (0, 1, 3, 9, 27, 49, 56, 61, 77, 81),
}
PALEY_SIZES = (5, 13, 17, 29, 37)
ROOK_SIZES = (9, 16, 25, 36)
PETERSEN_SIZE = 10
GRAPH_SIZES = sorted((*PALEY_SIZES, *ROOK_SIZES, PETERSEN_SIZE))


def circulant(size: int, residues: tuple[int, ...]) -> Matrix:
    differences = np.subtract.outer(np.arange(size), np.arange(size)) % size
    return np.isin(differences, residues).astype(np.float64)


def bibd(workers: int) -> Matrix:
    """A symmetric design: any two workers share the same number of subsets."""
    if workers not in DIFFERENCE_SETS:
        raise TraceError(f"assignment=bibd needs --workers in {list(DIFFERENCE_SETS)}")
    return circulant(workers, DIFFERENCE_SETS[workers])


def strongly_regular(workers: int) -> Matrix:
    """The adjacency matrix of a Paley, rook's or Petersen graph."""
    if workers in PALEY_SIZES:
        return circulant(workers, tuple(root * root % workers for root in range(1, workers)))
    if workers in ROOK_SIZES:
        same = np.eye(isqrt(workers))
        return np.kron(same, 1 - same) + np.kron(1 - same, same)
    if workers == PETERSEN_SIZE:
        pairs = [set(pair) for pair in combinations(range(5), 2)]
        return np.array([[one.isdisjoint(other) for one in pairs] for other in pairs], np.float64)
    raise TraceError(f"assignment=strongly-regular needs --workers in {GRAPH_SIZES}")


def coset(workers: int, copies: int, load: int) -> Matrix:
    """Copies of one circulant, side by side. A single copy is the cyclic assignment."""
    if workers % copies:
        raise TraceError(f"a coset code needs --workers to be a multiple of chunks={copies}")
    return np.hstack([circulant(workers // copies, tuple(range(load)))] * copies)


def random_diagonal(
    assignment: Matrix, chunks: int, spread: float, rng: np.random.Generator
) -> Matrix:
    diagonals = _signed_uniform((chunks, assignment.shape[1]), spread, rng)
    return np.vstack([assignment * diagonal for diagonal in diagonals])


def null_space(assignment: Matrix, chunks: int, rng: np.random.Generator) -> Matrix:
    """Hadamard products with vectors from the null space of the earlier blocks."""
    workers = assignment.shape[1]
    encoder = np.empty((0, workers))
    for _ in range(chunks):
        vector = _signed_uniform((workers,), 0.5, rng)
        vector -= np.linalg.pinv(encoder, RANK_CUTOFF) @ (encoder @ vector)
        rows = assignment * vector
        # Squared norms, not unit rows: only then is decoding exact when everyone answers.
        encoder = np.vstack([encoder, rows / (rows**2).sum(axis=1, keepdims=True)])
    return encoder


def _signed_uniform(shape: tuple[int, ...], spread: float, rng: np.random.Generator) -> Matrix:
    return rng.choice((-1.0, 1.0), shape) * rng.uniform(1 - spread, 1 + spread, shape)


def fractional_repetition(workers: int, group_size: int) -> Matrix:
    if workers % group_size:
        raise TraceError(
            f"encoding=exact needs --workers to be a multiple of stragglers + chunks = {group_size}"
        )
    return np.kron(np.eye(workers // group_size), np.ones((group_size, group_size)))


def chebyshev(assignment: Matrix, chunks: int) -> Matrix:
    """Vandermonde weights for fractional repetition: any `chunks` members of a group suffice."""
    group_size = assignment[0].sum()
    member = np.arange(assignment.shape[1]) % group_size
    points = np.cos(np.pi * (2 * member + 1) / (2 * group_size))
    return np.vstack([assignment * points**power for power in range(chunks)])


def decode(encoder: Matrix, chunks: int, responders: list[int]) -> tuple[Matrix, float]:
    """R, whose column u weights the replies into chunk u of the sum, and |B_S R - F|^2."""
    goal, received = _goal(encoder, chunks), encoder[:, responders]
    weights = np.linalg.lstsq(received, goal, rcond=RANK_CUTOFF)[0]
    return weights, float(((received @ weights - goal) ** 2).sum())


def _goal(encoder: Matrix, chunks: int) -> Matrix:
    return np.kron(np.eye(chunks), np.ones((len(encoder) // chunks, 1)))


@dataclass(frozen=True)
class Code:
    assignment: Matrix
    encoding: str
    chunks: int
    spread: float = 0.0

    def draw_encoder(self, rng: np.random.Generator) -> Matrix:
        match self.encoding:
            case "random-diagonal":
                return random_diagonal(self.assignment, self.chunks, self.spread, rng)
            case "null-space":
                return null_space(self.assignment, self.chunks, rng)
            case "exact":
                return chebyshev(self.assignment, self.chunks)
        return np.vstack([self.assignment] * self.chunks)

    def mean_error(self, responders: int, draws: int, rng: np.random.Generator) -> float:
        """The decoding error over fresh encoders and uniformly chosen responders."""
        workers = self.assignment.shape[1]
        errors = [
            decode(self.draw_encoder(rng), self.chunks, [*rng.permutation(workers)[:responders]])[1]
            for _ in range(draws)
        ]
        return float(np.mean(errors))


class CodeOptions(Protocol):
    """The options of gradient coding that decide its code."""

    @property
    def assignment(self) -> str: ...
    @property
    def encoding(self) -> str: ...
    @property
    def chunks(self) -> int: ...
    @property
    def load(self) -> int: ...
    @property
    def spread(self) -> float | None: ...
    @property
    def stragglers(self) -> int: ...


def choose_code(options: CodeOptions, workers: int) -> Code:
    encoding, chunks, name = options.encoding, options.chunks, options.assignment
    if encoding == "uncoded":
        return Code(np.eye(workers), encoding, chunks=1)
    if encoding == "exact":
        return Code(fractional_repetition(workers, options.stragglers + chunks), encoding, chunks)
    if encoding == "null-space":
        if name not in ("auto", "coset"):
            raise TraceError("encoding=null-space needs assignment=coset")
        name = "coset"
    if name == "bibd" or (name == "auto" and workers in DIFFERENCE_SETS):
        assignment, spread = bibd(workers), 0.0
    elif name == "strongly-regular" or (name == "auto" and workers in GRAPH_SIZES):
        assignment, spread = strongly_regular(workers), 0.0
    elif name == "coset" or (name == "auto" and workers % chunks == 0):
        assignment, spread = coset(workers, chunks, options.load), 0.5
    else:
        assignment, spread = coset(workers, 1, options.load), 0.0
    return Code(assignment, encoding, chunks, spread if options.spread is None else options.spread)


def _sizes(code: Code) -> tuple[int, int, float, float]:
    """m, k, the load of a worker, and what the other chunks add to a reply's second moment."""
    load = code.assignment[:, 0].sum()
    moments = (1 + code.spread**2 / 3) / (1 - code.spread**2)
    return code.chunks, len(code.assignment), load, moments * (code.chunks - 1) * load


def responder_bound(code: Code, responders: list[int]) -> float:
    """An upper bound on the mean error of random diagonals, for one set of responders."""
    m, k, load, crosstalk = _sizes(code)
    held = code.assignment[:, responders]
    gram = held.T @ held + crosstalk * np.eye(len(responders))
    return float(m * k - m * load**2 * np.linalg.pinv(gram).sum())


def spectral_bound(code: Code, stragglers: int) -> float:
    """The same for any `stragglers` workers, when all subsets have equally many holders."""
    m, k, load, crosstalk = _sizes(code)
    n = code.assignment.shape[1]
    q = n - stragglers
    first, second = np.append(np.linalg.svd(code.assignment, compute_uv=False), 0)[:2] ** 2
    return float(m * k - m * load**2 * q / ((first * q + second * stragglers) / n + crosstalk))


def encoder_bound(encoder: Matrix, chunks: int, responders: list[int]) -> float:
    """A loose upper bound on the error of any one encoder."""
    received = encoder[:, responders]
    aligned = ((_goal(encoder, chunks).T @ received) ** 2).sum(axis=0)
    return float(len(encoder) - (aligned / np.abs(received.T @ received).sum(axis=0)).sum())


def worst_case_floor(code: Code, stragglers: int) -> int:
    """No encoder on this assignment has a smaller error against its worst stragglers."""
    m, k, holdings = code.chunks, len(code.assignment), int(code.assignment.sum())
    return max(u * min(k, k * (stragglers + m - u) // holdings) for u in range(1, m + 1))
