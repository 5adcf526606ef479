"""Compare spiking marginals with exact enumeration on random trees, with default settings."""

import argparse
import time

import numpy as np

from spikerig.logic import FactorGraph, infer


def random_tree(rng: np.random.Generator, spread: float) -> tuple[FactorGraph, np.ndarray]:
    """Return a tree of 2 to 12 variables with log-normal tables of one to three, and its exact marginals."""
    graph = FactorGraph(n := int(rng.integers(2, 13)))
    scopes, joined = [[v] for v in range(n)], 1
    while joined < n:
        new = min(rng.choice([1, 1, 1, 2]), n - joined)
        scopes.append([int(rng.integers(joined)), *range(joined, joined + new)])
        joined += new
    states = np.indices((2,) * n).reshape(n, -1)
    joint = np.ones(2**n)
    for scope in scopes:
        graph.add_table(scope, table := rng.lognormal(0, spread, (2,) * len(scope)))
        joint *= table[tuple(states[scope])]
    return graph, states @ joint / joint.sum()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trees", type=int, default=50)
    parser.add_argument("--spread", type=float, default=1, help="of the logarithms of the tables' values")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, errors, covered, unsettled, began = np.random.default_rng(options.seed), [], [], 0, time.perf_counter()
    for seed in range(options.trees):
        graph, exact = random_tree(rng, options.spread)
        result = infer(graph, seed=seed)
        errors += list(np.abs(result.marginals - exact))
        covered += list((result.intervals[:, 0] <= exact) & (exact <= result.intervals[:, 1]))
        unsettled += len(result.unsettled)
    print(f"{len(errors)} marginals: worst error {max(errors):.4f}, mean {np.mean(errors):.4f}, {unsettled} unsettled")
    print(f"The intervals cover {np.mean(covered):.1%}. {(time.perf_counter() - began) / options.trees:.1f} s a tree.")
