import numpy as np
import pytest

from staysharp.apps.audit.design import Answers, Design, Pick, draw
from staysharp.apps.audit.findings import findings


def population(changed, size=2000):
    """Answers and labels. Confidence tells something, and one class is rare."""
    random = np.random.default_rng(1)
    labels, confidence = random.choice(4, size, p=[0.5, 0.3, 0.15, 0.05]), random.uniform(0.3, 1, size)
    adapted = np.where(random.random(size) < confidence, labels, (labels + 1) % 4)
    frozen = np.where(random.random(size) < changed, (adapted + random.integers(1, 4, size)) % 4, adapted)
    return Answers(adapted, confidence, frozen, random.random(size)), labels


def test_estimates_by_hand():
    """90 unchanged rows, of which the weights say 2/3 are right. Of 10 changed ones, 3 in 4 gain and 1 loses."""
    picks = [(0, 0, 60), (1, 1, 30), *[(0, 1, 2.5)] * 4]
    design = Design(100, 90, 10, [Pick(0, *each, [0, 0, 0]) for each in picks])
    found = findings(design, [0, 0, 0, 0, 0, 1])
    assert (found.accuracy, found.frozen_accuracy, found.gain) == pytest.approx((0.675, 0.625, 0.05))
    assert found.recalls[0] == pytest.approx((5, 67.5 / 97.5, 60 / 97.5))
    assert -0.1 < found.gain.low < 0.05 < found.gain.high < 0.1
    partly = findings(design, [None, None, 0, None, None, None])
    assert (partly.accuracy, partly.gain, partly.recalls) == (None, pytest.approx(0.1), {})


@pytest.mark.parametrize("changed", [0, 0.002, 0.3, 1])
@pytest.mark.parametrize("count", [4, 50, 290, 400])
def test_picks_are_distinct_and_as_many_as_asked(changed, count):
    answers, _ = population(changed, 300)
    picks = draw(answers, 300, count, np.random.default_rng(0)).picks
    assert len({each.place for each in picks}) == len(picks) == min(count, 300)
    assert min(each.weight for each in picks) >= 1


def test_a_weight_is_the_inverse_of_its_chance():
    (answers, _), random, totals = population(0.2, 60), np.random.default_rng(0), np.zeros(60)
    for _ in range(600):
        for pick in draw(answers, 60, 30, random).picks:
            totals[pick.place] += pick.weight / 600
    assert totals == pytest.approx(1, abs=0.3)
    assert totals.mean() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(("changed", "most"), [(0.1, 0.5), (0.6, 1)])
def test_intervals_cover_the_truth_and_are_narrow(changed, most):
    (answers, labels), random = population(changed), np.random.default_rng(0)
    right = answers.adapted == labels
    gains = right.astype(int) - (answers.frozen == labels)
    designs = [draw(answers, len(labels), 50, random) for _ in range(100)]
    found = [findings(d, [labels[pick.place] for pick in d.picks], by_class=False) for d in designs]
    assert np.mean([each.gain.low <= gains.mean() <= each.gain.high for each in found]) >= 0.84
    assert np.mean([each.accuracy.low <= right.mean() <= each.accuracy.high for each in found]) >= 0.84
    assert np.mean([each.gain.high - each.gain.low for each in found]) <= most * 3.29 * gains.std() / 50**0.5
