"""Against hand-worked cases, the paper's figures, scipy and brute force."""

import itertools

import numpy as np
import pytest
from scipy import stats

from protoseq.reports.statistics import (
    interquartile_mean,
    mcnemar_test,
    mean_and_interval,
    wilcoxon_test,
)


@pytest.mark.parametrize(
    ("b", "c", "chi2"),
    [(25, 1, 22.1538), (54, 11, 28.4462), (766, 2, 760.0208), (322, 53, 192.9627), (54, 0, 54)],
)
def test_published_mcnemar_statistics(b, c, chi2):
    statistic, p, exact = mcnemar_test(b, c)
    assert statistic == pytest.approx(chi2, abs=5e-5) and max(p, exact) < 1e-4


def test_mcnemar_by_hand():
    assert mcnemar_test(0, 0) == (0, 1, 1)
    assert mcnemar_test(4, 0) == pytest.approx((4, 0.0455, 2 / 16), abs=1e-4)


@pytest.mark.parametrize(
    ("interval", "expected"),
    [("t", "2.00 ± 2.48"), ("se", "2.00 ± 0.58"), ("bootstrap", "2.00 [1.00, 3.00]")],
)
def test_intervals_by_hand(interval, expected):
    """All three draws are the least value one time in 27, which is more than 2.5%."""
    assert mean_and_interval([1, 2, 3], 2, interval) == expected


def test_the_interquartile_mean_by_hand():
    assert interquartile_mean([[0, 0], [1, 1], [3, 3], [90, 90]]) == pytest.approx((2, 2, 2))
    mean, low, high = interquartile_mean([[1, 2, 3, 100], [1, 2, 3, -100]])
    assert low < mean == 2 < high


def test_with_equal_seeds_it_is_the_trimmed_mean_that_rliable_takes():
    for shape in (9, 5), (2, 3), (7, 2):
        scores = np.random.default_rng(1).random(shape)
        assert interquartile_mean(scores)[0] == pytest.approx(stats.trim_mean(scores, 0.25, None))


def test_more_seeds_give_a_maze_no_more_weight_and_one_seed_gives_no_interval():
    assert interquartile_mean([[0, 0], [1] * 10])[0] == pytest.approx(0.5)
    mean, *ends = interquartile_mean([[0], [1, 1]])
    assert mean == pytest.approx(0.5) and np.isnan(ends).all()


def test_wilcoxon_with_five_equal_differences():
    assert wilcoxon_test(np.array([0.3, 0.1 + 0.2, 0.3, 0.3, 0.3] + [0] * 95)) == (1, 2 / 2**5)
    assert wilcoxon_test(np.zeros(9)) == (0, 1)


@pytest.mark.parametrize("seed", range(5))
def test_wilcoxon_agrees_with_trying_every_sign_and_with_scipy(seed):
    rng = np.random.default_rng(seed)
    tied = rng.choice([-2, -1, 1, 2, 3], 10)
    ranks = stats.rankdata(abs(tied))
    sums = np.array(list(itertools.product([-1, 1], repeat=10))) @ ranks
    assert wilcoxon_test(tied)[1] == pytest.approx(np.mean(abs(sums) >= abs(np.sign(tied) @ ranks)))
    untied = rng.normal(0.3, 1, 40)
    assert wilcoxon_test(untied)[1] == pytest.approx(stats.wilcoxon(untied, method="exact").pvalue)
