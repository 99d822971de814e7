"""The arithmetic of health, on plain arrays."""

import copy
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from staysharp.domains import judge
from staysharp.monitor import alerts, estimates
from staysharp.monitor.alerts import Camera, Rates
from staysharp.monitor.estimates import Confidence
from staysharp.monitor.fallback import ERROR_RATE, Contest
from staysharp.monitor.health import Estimate, Health

NONE = np.empty(0)


def test_an_estimate_is_a_number_that_keeps_its_interval():
    estimate = copy.deepcopy(Estimate(0.5, 0.25, 0.75))
    assert (estimate + 1, estimate.low, estimate.high) == (1.5, 0.25, 0.75)
    written = json.loads(json.dumps(Health(accuracy=estimate, alerts=(alerts.STUCK,)).as_dict()))
    assert written["accuracy"] == {"value": 0.5, "low": 0.25, "high": 0.75}
    assert (written["frozen_accuracy"], written["alerts"][0]["kind"]) == (None, "stuck")


def test_the_temperature_makes_confidence_equal_accuracy():
    """σ(4 / T) = 0.8 at T = 4 / ln 4."""
    assert judge.temperature_for(np.array([[4.0, 0]]), 0.8) == pytest.approx(4 / math.log(4), rel=1e-3)


def test_the_offset_follows_margins_and_spread():
    assert Confidence(1, 4, 10).offset(2, 5) == pytest.approx(0.45 + (1.6 - 1.25) * math.log(2))


def test_without_labels_accuracy_is_the_offset_confidence():
    estimate = estimates.accuracy(np.full(100, 0.5), math.log(2), NONE, NONE, 10**9)
    reach = 2.353 * estimates.ACCURACY_ERROR  # Student's 95% point
    expected = [1 / (1 + math.exp(-x) / 2) for x in (0, -reach, reach)]
    assert [estimate, estimate.low, estimate.high] == pytest.approx(expected, abs=2e-3)


def test_without_a_reference_labels_give_the_beta_posterior():
    """Beta(16, 6) has the quantiles 0.734, 0.563 and 0.868."""
    estimate = estimates.accuracy(np.full(9, 0.7), None, np.full(20, 0.7), np.arange(20) < 15, 10**9)
    assert [estimate, estimate.low, estimate.high] == pytest.approx([0.734, 0.563, 0.868], abs=2e-3)


def test_labels_overrule_a_reference_that_is_far_off():
    estimate = estimates.accuracy(np.full(9, 0.8), 0.0, np.full(50, 0.8), np.arange(50) < 10, 1000)
    assert estimate.low < 0.2 < estimate.high < 0.4


def test_labels_on_the_doubtful_images_do_not_drag_the_estimate_down():
    confidences = np.repeat([0.5, 0.95], [100, 900])
    estimate = estimates.accuracy(confidences, None, np.full(200, 0.5), np.arange(200) % 2 == 0, 1000)
    assert estimate == pytest.approx(0.905, abs=0.005)


def test_the_gain_is_the_changed_share_times_what_labels_show_of_it():
    differences = np.repeat([1.0, -1, 0], [300, 100, 100])
    assert estimates.gain(0.25, 1000, None, differences, differences) == pytest.approx(0.25 * 0.4, abs=1e-3)
    wrong = estimates.gain(0.25, 1000, 0.4, -differences, -differences - 0.4)
    assert wrong.low < -0.1 < wrong.high < 0


@given(st.integers(0, 60), st.integers(0, 60), st.none() | st.floats(-3, 3), st.floats(0, 1))
def test_intervals_are_ordered_and_within_bounds(right, wrong, offset, confidence):
    labelled = np.full(right + wrong, confidence)
    total = estimates.accuracy(np.full(5, confidence), offset, labelled, np.arange(len(labelled)) < right, 50)
    differences = np.repeat([1.0, -1], [wrong, right])
    frozen = estimates.less(
        total, estimates.gain(confidence, 40, offset and offset / 3, differences, differences)
    )
    assert all(0 <= each.low <= each <= each.high <= 1 for each in (total, frozen))


def test_eight_losses_in_a_row_are_the_fewest_that_fall_back():
    """0.75 · (1.2⁷ + 1.4⁷ + 1.6⁷ + 1.8⁷) / 4 = 19.2, and the next is 32.6."""
    assert [Contest().after(0, losses).frozen_answers for losses in (7, 8)] == [False, True]
    assert not Contest().after(0, 8).after(8, 0).frozen_answers


def falls_back(chance, generator, rounds, size):
    contest = Contest()
    for losses in generator.binomial(size, chance, rounds).tolist():
        contest = contest.after(size - losses, losses)
        if contest.frozen_answers:
            return True
    return False


@pytest.mark.parametrize(("rounds", "size"), [(150, 1), (30, 20)])
def test_a_tie_falls_back_at_most_at_the_stated_rate_however_often_it_is_tested(rounds, size):
    generator = np.random.default_rng(0)
    assert 0.005 < np.mean([falls_back(0.5, generator, rounds, size) for _ in range(600)]) <= ERROR_RATE
    assert np.mean([falls_back(0.75, generator, rounds, size) for _ in range(50)]) > 0.95


def test_a_good_past_does_not_hide_a_bad_present():
    assert Contest().after(500, 0).after(0, 15).frozen_answers


def rate_alerts(answers, classes, every=64):
    rates = Rates()
    for block in np.split(answers, range(every, len(answers), every)):
        rates = rates.see(block, classes)
        yield list(rates.alerts(classes))


@pytest.mark.parametrize("run", [1, 10])
@pytest.mark.parametrize("shares", [[0.97, 0.03], [0.1] * 10, [0.001] * 1000])
def test_steady_rates_raise_no_alarm_even_in_runs(shares, run):
    answers = np.random.default_rng(0).choice(len(shares), 20_000 // run, p=shares).repeat(run)
    assert not any(rate_alerts(answers, len(shares), every=256))


def test_a_rare_class_that_halves_is_named():
    answers = np.random.default_rng(0).random(16_000) < np.repeat([0.03, 0.015], [12_000, 4000])
    found = list(rate_alerts(answers, 2, every=1000))
    assert not any(found[:12])
    [alert] = next(each for each in found if each)
    assert (alert.kind, alert.class_index) == ("class_rate", 1)


def test_breadth_counts_the_classes_in_use():
    assert alerts.breadth(np.array([0, 0, 1, 1])) == 3  # 4 of 12 ordered pairs agree
    assert alerts.breadth(np.arange(50)) == alerts.MANY


def test_narrow_answers_are_a_collapse_only_if_the_model_is_the_cause():
    narrow, broad, equal = np.zeros(128, int), np.arange(128) % 10, np.full(10, 0.1)
    assert not alerts.collapse(narrow, np.stack([narrow, narrow], 1), None)
    assert not alerts.collapse(broad, np.stack([broad, broad], 1), equal)
    assert alerts.collapse(narrow, np.stack([narrow, broad], 1), None)
    assert alerts.collapse(narrow, np.empty((0, 2)), equal)


def test_the_camera_is_covered_or_stuck_only_while_it_lasts():
    scenes = np.random.default_rng(0).normal(size=(200, 3, 4, 4))
    camera = Camera().see(scenes)
    assert not camera.see(0.01 * scenes[:29]).alerts()
    assert not camera.see(0.2 * scenes).alerts()
    assert camera.see(0.01 * scenes[:30]).alerts() == [alerts.COVERED]
    assert not camera.see(scenes[[0] * 99]).alerts()
    assert camera.see(scenes[[0] * 100]).alerts() == [alerts.STUCK]
    assert not camera.see(scenes[[0] * 100 + [1]]).alerts()
