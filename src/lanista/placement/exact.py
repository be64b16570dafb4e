"""Exact solves for small graphs: every placement in turn, or an integer program for the load model."""

from typing import Any

import numpy as np

from lanista.errors import UsageError
from lanista.placement.baselines import cut_in_runs
from lanista.placement.problem import UNFIT, Problem
from lanista.placement.search import Search


def exact(search: Search) -> None:
    if not enumerated(search, 1_000_000 if search.problem.objective != "throughput" else 5000):
        if search.problem.objective != "throughput":
            graph = search.problem.graph
            raise UsageError(
                f"{len(graph)} nodes on {graph.devices} devices have too many placements to try them all. "
                "Use the default method, which says how far from the best it may be."
            )
        cut_in_runs(search, np.arange(len(search.problem.graph)))
        integer_program(search, search.seconds_left)


def enumerated(search: Search, most: int) -> bool:
    """Tries them all, unless there are more than `most`. If it finishes, the best is its own bound."""
    rows = _placements(search.problem, most)
    if rows is None:
        return False
    for start in range(0, len(rows), 500):
        if start and search.is_over:
            break
        search.scores(rows[start : start + 500].astype(np.int64))
    else:
        search.bound = search.least
    search.submit(search.best)
    return True


def _placements(problem: Problem, most: int) -> np.ndarray | None:
    """Of like devices, one is used only if the one before it already is."""
    likeness, rows = problem.likeness, np.zeros((1, 0), np.int16)
    before = [max(np.flatnonzero(likeness[:device] == like), default=-1) for device, like in enumerate(likeness)]
    for allowed in problem.graph.allowed:
        options = [
            (one, rows if before[one] < 0 else rows[(rows == before[one]).any(1)]) for one in allowed.nonzero()[0]
        ]
        if sum(len(kept) for _, kept in options) > most:
            return None
        rows = np.vstack([np.column_stack([kept, np.full(len(kept), device, np.int16)]) for device, kept in options])
    return rows


def integer_program(search: Search, seconds: float) -> None:
    """By HiGHS. `x[v, d]` says that node v is on device d, and `y[e, d]` that net e enters or leaves d."""
    from scipy import sparse
    from scipy.optimize import Bounds, LinearConstraint, milp

    graph, likeness = search.problem.graph, search.problem.likeness
    nodes, count, nets, each = len(graph), graph.devices, len(graph.price), sparse.eye_array(graph.devices)
    sources, readers, _ = graph.edges
    unit, picks = search.bound or graph.work.max() or 1.0, sparse.eye_array(nodes, format="csr")
    apart = sparse.kron(picks[sources] - picks[readers], each)
    crossing = sparse.kron(sparse.eye_array(nets, format="csr")[graph.net[graph.pin != graph.source[graph.net]]], each)
    on_device = sparse.kron(np.ones((1, nodes)), each).tocsr()
    moved = sparse.kron(graph.price[None] / unit, sparse.diags_array(graph.is_accelerator.astype(float)))
    rows: list[Any] = [
        ([sparse.kron(picks, np.ones((1, count))), None, None], 1, 1),
        ([on_device * (graph.size[:, None] / graph.capacity).ravel(), None, None], 0, 1),
        ([on_device * (graph.time / unit).ravel(), moved, -np.ones((count, 1))], -np.inf, 0),
        *(([sign * apart, crossing, None], 0, np.inf) for sign in (1, -1)),
    ]
    limits = [np.concatenate([np.full(row[0][0].shape[0], row[side], float) for row in rows]) for side in (1, 2)]
    # Like devices are numbered by their heaviest nodes: the k-th heaviest node is on one of the first k.
    place = np.array([np.sum(likeness[:device] == like) for device, like in enumerate(likeness)])
    allowed = graph.allowed & (place <= np.argsort(np.argsort(-graph.work))[:, None])
    ceiling = search.least / unit * (1 + 1e-6) if search.least < UNFIT else np.inf
    result = milp(
        np.append(np.zeros((nodes + nets) * count), 1.0),
        constraints=LinearConstraint(sparse.block_array([row[0] for row in rows], format="csr"), *limits),
        integrality=np.arange((nodes + nets) * count + 1) < nodes * count,
        bounds=Bounds(0, np.concatenate([allowed.ravel(), np.ones(nets * count), [ceiling]])),
        options={"time_limit": max(seconds, 0.05), "mip_rel_gap": 1e-6},
    )
    if result.x is not None:
        search.submit(result.x[: nodes * count].reshape(nodes, count).argmax(1))
    if result.status in (0, 1) and np.isfinite(result.get("mip_dual_bound") or np.nan):
        search.bound = max(search.bound, min(search.least, result.mip_dual_bound * unit))
