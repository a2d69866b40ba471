"""On simulated timings, whose truth is known."""

import itertools

import numpy
import pytest

from compile_explorer.results.events import Sample
from compile_explorer.results.statistics import (
    ERROR_OF_A_LOOK,
    LOOKS,
    Speedup,
    StoppingRule,
    break_even_steps,
    paired_speedup,
)


def wandering(seed, pairs, slowdown=1.0):
    """A machine that drifts between 134 and 259 ms, with jitter and a stall in one step of twenty."""
    generator = numpy.random.default_rng(seed)
    level = 196 + 62 * numpy.sin(numpy.cumsum(generator.normal(0, 0.3, pairs)))
    noise = generator.lognormal(0, 0.05, (2, pairs)) * numpy.where(generator.random((2, pairs)) < 0.05, 3, 1)
    eager, planned = level * noise
    return [Sample(index, a, b * slowdown) for index, (a, b) in enumerate(zip(eager, planned, strict=True))]


@pytest.mark.parametrize("pairs", [10, 50, 200])
def test_equal_steps_seldom_get_a_verdict(pairs):
    verdicts = [paired_speedup(wandering(seed, pairs)).verdict for seed in range(300)]
    assert verdicts.count("no clear difference") >= 294


def test_a_tenth_slower_is_found_and_the_interval_holds_the_truth():
    speedups = [paired_speedup(wandering(seed, 50, slowdown=1.1)) for seed in range(300)]
    assert sum(speedup.verdict == "slower" for speedup in speedups) >= 285
    assert sum(speedup.low <= 1 / 1.1 <= speedup.high for speedup in speedups) >= 294


def test_recompiled_samples_count_for_nothing():
    samples = wandering(0, 20)
    assert paired_speedup([*samples, *[Sample(20, 1, 9000, recompiled=True)] * 20]) == paired_speedup(samples)


@pytest.mark.parametrize(
    ("speedup", "verdict", "steps"),
    [
        (Speedup(2, 1.9, 2.1), "faster", 200),
        (Speedup(2, 0.9, 3), "no clear difference", None),
        (Speedup(1.005, 1.004, 1.006), "no clear difference", None),
        (Speedup(0.5, 0.4, 0.6), "slower", None),
    ],
)
def test_verdict_and_break_even(speedup, verdict, steps):
    assert speedup.verdict == verdict
    assert break_even_steps(10, 100, speedup) == steps


def taken(samples, pair_s, rule):
    return next(samples[:n] for n in range(1, len(samples) + 1) if rule.is_over(samples[:n], n * pair_s))


@pytest.mark.parametrize("pair_s", [0.1, 0.8])
def test_repeated_looks_at_equal_steps_seldom_give_a_verdict(pair_s):
    trials = [taken(wandering(seed, 101), pair_s, StoppingRule(10)) for seed in range(400)]
    assert sum(paired_speedup(trial).verdict != "no clear difference" for trial in trials) <= 0.05 * 400


def test_one_look_errs_no_more_often_than_its_share_whatever_the_signs():
    assert (len(LOOKS) + 1) * ERROR_OF_A_LOOK <= 0.05
    sizes = numpy.linspace(0.1, 0.9, 12)
    wrong = [
        paired_speedup([Sample(0, numpy.exp(log), 1) for log in sizes * signs]).verdict
        != "no clear difference"
        for signs in itertools.product((-1, 1), repeat=12)
    ]
    assert 0 < numpy.mean(wrong) <= ERROR_OF_A_LOOK


def test_a_clear_verdict_ends_sampling_once_it_is_sharp_unless_plans_are_ranked():
    calm = [Sample(0, 100, 200 * noise) for noise in numpy.random.default_rng(0).lognormal(0, 0.04, 200)]
    assert len(taken(calm, 0.125, StoppingRule(10))) <= 40
    assert len(taken(calm, 0.125, StoppingRule(10, for_ranking=True))) == 80
    assert len(taken(wandering(0, 200, slowdown=2), 0.125, StoppingRule(10))) == 80


def test_a_slow_model_goes_on_until_it_can_tell_but_within_its_limit():
    def found(patience):
        trials = [
            taken(wandering(seed, 80, 1.1), 0.8, StoppingRule(10, patience=patience)) for seed in range(100)
        ]
        assert max(map(len, trials)) * 0.8 <= 10 * patience + 0.8
        return sum(paired_speedup(trial).verdict == "slower" for trial in trials)

    assert found(patience=1) < 50
    assert found(patience=6) >= 95
