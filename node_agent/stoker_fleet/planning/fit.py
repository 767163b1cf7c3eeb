"""A cost model from measured steps: least squares, with no cost below zero."""

import math
from collections.abc import Sequence
from itertools import combinations

from stoker_core.cost import TERM_PAIRS, TERMS, CostModel, StepTotals

_INDEPENDENT = 1e-6  # a term that varies less than this, given the others, cannot be told from them
_STANDARD_PER_MEAN_DEVIATION = math.sqrt(math.pi / 2)  # of a normal distribution
_BETTER = 1 + 1e-7  # a further term must explain more than the rounding of the totals does


def pooled(totals: Sequence[StepTotals]) -> StepTotals:
    """As if one worker had taken all the steps."""
    return StepTotals(
        prompt_steps=sum(each.prompt_steps for each in totals),
        stream_steps=sum(each.stream_steps for each in totals),
        most_streams=max(each.most_streams for each in totals),
        sums=tuple(map(sum, zip(*(each.sums for each in totals), strict=True))),
        products=tuple(map(sum, zip(*(each.products for each in totals), strict=True))),
        plain_steps=sum(each.plain_steps for each in totals),
        deviations=sum(each.deviations for each in totals),
        fetched_tokens=sum(each.fetched_tokens for each in totals),
        fetch_s=sum(each.fetch_s for each in totals),
    )


def fit(totals: StepTotals) -> CostModel:
    """With five terms, trying every subset of them is exact, and takes under a millisecond."""
    products = dict(zip(TERM_PAIRS, totals.products, strict=True))
    norms = {term: math.sqrt(products[term, term]) for term in range(TERMS) if products[term, term] > 0}
    best, most_explained = dict[int, float](), 0.0
    for size in range(1, len(norms) + 1):
        for terms in combinations(norms, size):
            matrix = [[products[min(a, b), max(a, b)] / (norms[a] * norms[b]) for b in terms] for a in terms]
            sums = [totals.sums[term] / norms[term] for term in terms]
            costs = _solve(matrix, sums)
            if costs is None or min(costs) < 0:
                continue
            explained = sum(cost * total for cost, total in zip(costs, sums, strict=True))
            if explained > most_explained * _BETTER:
                best = {term: cost / norms[term] for term, cost in zip(terms, costs, strict=True)}
                most_explained = explained
    bias = 1 + jitter(totals) ** 2  # the weights find a harmonic mean, which is this far below the mean
    return CostModel(*(bias * best.get(term, 0.0) for term in range(TERMS)))


def jitter(totals: StepTotals) -> float:
    """The standard deviation of like steps, as a share of their time."""
    return _STANDARD_PER_MEAN_DEVIATION * totals.deviations / max(1, totals.plain_steps)


def _solve(matrix: list[list[float]], right: list[float]) -> list[float] | None:
    """Gauss-Jordan, which needs no pivoting on a Gram matrix. None if that is singular."""
    rows = [[*row, value] for row, value in zip(matrix, right, strict=True)]
    for index in range(len(rows)):
        if (pivot := rows[index][index]) < _INDEPENDENT:
            return None
        unit = [value / pivot for value in rows[index]]
        rows = [[value - row[index] * part for value, part in zip(row, unit, strict=True)] for row in rows]
        rows[index] = unit
    return [row[-1] for row in rows]
