"""Intervals and tests. scipy and statsmodels load late, since every script imports this package."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import fmean
from typing import Literal

import numpy as np

Interval = Literal["t", "se", "bootstrap"]
INTERVALS = {
    "t": "95% interval by Student's t",
    "se": "standard error",
    "bootstrap": "95% bootstrap interval",
}
_RESAMPLES = 2000


def bounds(values: np.ndarray, interval: Interval) -> tuple[np.ndarray, np.ndarray]:
    """The ends of the interval around the mean over the first axis, which holds the seeds."""
    from scipy import stats

    mean = values.mean(0)
    if len(values) < 2 or not values.size:
        return mean, mean
    if interval == "bootstrap":
        settings = {"n_resamples": _RESAMPLES, "method": "percentile", "random_state": 0}
        return stats.bootstrap([values], np.mean, **settings).confidence_interval
    half = values.std(0, ddof=1) / len(values) ** 0.5
    half *= stats.t.ppf(0.975, len(values) - 1) if interval == "t" else 1
    return mean - half, mean + half


def decimals(value: float, least: int, significant: int = 3) -> int:
    """How many it takes to show these significant digits, so that no small number reads 0.00."""
    return (
        max(least, significant - 1 - math.floor(math.log10(abs(value))))
        if abs(value) > 1e-9
        else least
    )


def mean_and_interval(
    values: Sequence[float | None], digits: int, interval: Interval = "t", share: bool = False
) -> str:
    """The mean over the seeds, and half the width of its interval; or its ends, if it is lopsided.

    The interval of a `share` is cut at 0 and 1.
    """
    known = [value for value in values if value is not None]
    if not known:
        return "–"
    digits = digits if share or not digits else decimals(fmean(known), digits)
    text = f"{fmean(known):.{digits}f}"
    if len(known) > 1:
        low, high = map(float, bounds(np.array(known, float), interval))
        if interval == "bootstrap" or (share and not -1e-9 <= low <= high <= 1 + 1e-9):
            low, high = (max(low, 0), min(high, 1)) if share else (low, high)
            text += f" [{low:.{digits}f}, {high:.{digits}f}]"
        else:
            text += f" ± {(high - low) / 2:.{decimals((high - low) / 2, digits, 1)}f}"
    return text if len(known) == len(values) else f"{text} ({len(known)} of {len(values)} seeds)"


def interquartile_mean(strata: Sequence[Sequence[float]]) -> tuple[float, float, float]:
    """The mean of the middle half of all scores, and its 95% interval; NaN if one has a lone seed.

    Each stratum weighs the same, and the bootstrap draws its seeds anew, as in rliable.
    """
    # As if each score stood so often that all strata had this many, of which a quarter is cut.
    count = math.lcm(*map(len, strata)) * len(strata)
    cut = count // 4 / count
    weights = np.concatenate([[1 / len(scores) / len(strata)] * len(scores) for scores in strata])

    def middle(parts: list[np.ndarray]) -> np.ndarray:
        scores = np.hstack(parts)
        order = scores.argsort(1)
        up_to = weights[order].cumsum(1).clip(cut, 1 - cut)
        kept = np.diff(up_to, axis=1, prepend=cut)
        return (np.take_along_axis(scores, order, 1) * kept).sum(1) / (1 - 2 * cut)

    rng = np.random.default_rng(0)
    draws = middle([rng.choice(scores, (_RESAMPLES, len(scores))) for scores in strata])
    low, high = np.percentile(draws, [2.5, 97.5]) if min(map(len, strata)) > 1 else [np.nan] * 2
    return middle([np.array([scores]) for scores in strata]).item(), low, high


@cache
def mcnemar_test(b: int, c: int) -> tuple[float, float, float]:
    """Chi-squared without continuity correction, its p, and the exact binomial p (Appendix J)."""
    from statsmodels.stats.contingency_tables import mcnemar

    if b + c == 0:
        return 0.0, 1.0, 1.0
    counts = [[0, b], [c, 0]]
    approximate = mcnemar(counts, exact=False, correction=False)
    return approximate.statistic, approximate.pvalue, mcnemar(counts, exact=True).pvalue


def wilcoxon_test(differences: np.ndarray) -> tuple[int, float]:
    """The side that the signed ranks lean to, as 1, 0 or -1, and the p of Wilcoxon's test.

    It is exact for up to 200 differences, even if they tie.
    """
    from scipy.stats import rankdata, wilcoxon

    differences = differences.round(9)  # sums of the same rewards may differ in their last digits
    differences = differences[differences != 0]
    ranks = (2 * rankdata(abs(differences))).astype(int)  # doubled, since ties give halves
    side = int(np.sign(np.sign(differences) @ ranks))
    if len(differences) > 200:
        return side, float(wilcoxon(differences).pvalue)
    chances = np.ones(1)  # of each sum of the positive ranks
    for rank in ranks:
        chances = (np.pad(chances, (0, rank)) + np.pad(chances, (rank, 0))) / 2
    lesser = min(ranks[differences > 0].sum(), ranks[differences < 0].sum())
    return side, min(1.0, 2 * float(chances[: lesser + 1].sum()))


def holm(ps: Sequence[float]) -> list[float]:
    """Each p, corrected for the number of tests."""
    from statsmodels.stats.multitest import multipletests

    return multipletests(ps, method="holm")[1].tolist() if ps else []
