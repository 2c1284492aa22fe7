"""Intervals and tests. scipy and statsmodels load late, since every script imports this package."""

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


@cache
def _t_quantile(degrees: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees, 0.975))


def bounds(values: np.ndarray, interval: Interval) -> tuple[np.ndarray, np.ndarray]:
    """The ends of the interval around the mean over the first axis, which holds the seeds."""
    mean, count = values.mean(0), len(values)
    if count < 2:
        return mean, mean
    if interval == "bootstrap":
        draws = np.random.default_rng(0).multinomial(count, [1 / count] * count, _RESAMPLES)
        low, high = np.percentile(draws @ values / count, [2.5, 97.5], axis=0)
        return low, high
    half = values.std(0, ddof=1) / count**0.5 * (_t_quantile(count - 1) if interval == "t" else 1)
    return mean - half, mean + half


def mean_and_interval(
    values: Sequence[float | None], digits: int, interval: Interval = "t", share: bool = False
) -> str:
    """The mean over the seeds, and half the width of its interval; or its ends, if it is lopsided.

    The interval of a `share` is cut at 0 and 1.
    """
    known = [value for value in values if value is not None]
    if not known:
        return "–"
    text = f"{fmean(known):.{digits}f}"
    if len(known) > 1:
        low, high = map(float, bounds(np.array(known, float), interval))
        if interval == "bootstrap" or (share and not -1e-9 <= low <= high <= 1 + 1e-9):
            low, high = (max(low, 0), min(high, 1)) if share else (low, high)
            text += f" [{low:.{digits}f}, {high:.{digits}f}]"
        else:
            text += f" ± {(high - low) / 2:.{digits}f}"
    return text if len(known) == len(values) else f"{text} ({len(known)} of {len(values)} seeds)"


def interquartile_mean(strata: Sequence[Sequence[float]]) -> tuple[float, float, float]:
    """The mean of the middle half of all scores, and its 95% interval; NaN if one has a lone seed.

    Each stratum weighs the same, and the bootstrap draws its seeds anew. With equal numbers of
    seeds this is rliable's, which cuts off a whole number of scores.
    """
    weights = np.concatenate([np.full(len(each), 1 / len(each) / len(strata)) for each in strata])
    cut = len(weights) // 4 / len(weights)

    def middle(scores: np.ndarray) -> np.ndarray:
        above = weights[scores.argsort(-1)].cumsum(-1).clip(cut, 1 - cut)
        return (np.sort(scores) * np.diff(above, prepend=cut)).sum(-1) / (1 - 2 * cut)

    rng = np.random.default_rng(0)
    draws = np.hstack([rng.choice(scores, (_RESAMPLES, len(scores))) for scores in strata])
    ends = np.percentile(middle(draws), [2.5, 97.5]) if min(map(len, strata)) > 1 else [np.nan] * 2
    return float(middle(np.concatenate(strata))), ends[0], ends[1]


@cache
def mcnemar_test(b: int, c: int) -> tuple[float, float, float]:
    """Chi-squared without continuity correction, its p, and the exact binomial p (Appendix J)."""
    from statsmodels.stats.contingency_tables import mcnemar

    if b + c == 0:
        return 0.0, 1.0, 1.0
    counts = [[0, b], [c, 0]]
    approximate = mcnemar(counts, exact=False, correction=False)
    return approximate.statistic, approximate.pvalue, mcnemar(counts, exact=True).pvalue


def wilcoxon_test(differences: np.ndarray) -> float:
    """The p of Wilcoxon's signed-rank test: exact for up to 200 differences, even if they tie."""
    from scipy.stats import rankdata, wilcoxon

    differences = differences.round(9)  # sums of the same rewards may differ in their last digits
    differences = differences[differences != 0]
    if len(differences) > 200:
        return float(wilcoxon(differences).pvalue)
    ranks = (2 * rankdata(abs(differences))).astype(int)  # doubled, since ties give halves
    chances = np.ones(1)  # of each sum of the positive ranks
    for rank in ranks:
        chances = (np.pad(chances, (0, rank)) + np.pad(chances, (rank, 0))) / 2
    lesser = min(ranks[differences > 0].sum(), ranks[differences < 0].sum())
    return min(1.0, 2 * float(chances[: lesser + 1].sum()))


def holm(ps: Sequence[float]) -> list[float]:
    """Each p, corrected for the number of tests."""
    from statsmodels.stats.multitest import multipletests

    return multipletests(ps, method="holm")[1].tolist() if ps else []
