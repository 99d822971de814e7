import json
import re
import warnings
from dataclasses import asdict
from html import unescape

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from staysharp.apps.pages.classes import MOST_CLASSES, class_table, confusion_matrix
from staysharp.class_metrics import NO_CLASS, STRETCH, Confusion, WorstStretch, balanced_accuracy, macro_f1


def counted(labels, predictions):
    confusion = Confusion()
    confusion.add(labels, predictions)
    return confusion


def grid(html):
    rows = [re.findall(r"<t[hd][ >].*?</t[hd]>", row) for row in html.split("<tr>")[1:]]
    return [[unescape(re.sub("<.*?>", "", cell)) for cell in row] for row in rows]


def test_scores_by_hand():
    # Class 2 is never predicted, class 7 never occurs, and one image has no prediction.
    classes = counted([0, 0, 0, 0, 1, 1, 2], [0, 0, 0, 1, 1, 7, NO_CLASS]).classes()
    assert {index: (each.images, each.recall, each.precision) for index, each in classes.items()} == {
        0: (4, 75, 100),
        1: (2, 50, 50),
        2: (1, 0, None),
        7: (0, None, 0),
    }
    assert balanced_accuracy(classes.values()) == pytest.approx((75 + 50 + 0) / 3)
    assert macro_f1(classes.values()) == pytest.approx((600 / 7 + 50 + 0 + 0) / 4)


@pytest.mark.parametrize(("count", "images"), [(2, 200), (10, 15), (100, 2000), (21_000, 1000)])
def test_scores_agree_with_scikit_learn(count, images):
    random = np.random.default_rng(count)
    labels = np.minimum(random.geometric(min(0.9, 3 / count), images), count) - 1
    predictions = np.where(random.random(images) < 0.6, labels, random.integers(0, count, images))
    confusion = counted(labels[:7], predictions[:7])
    confusion = Confusion(json.loads(json.dumps(confusion.cells())))
    confusion.add(labels[7:], predictions[7:])
    assert len(confusion.counts) <= images
    classes = confusion.classes().values()
    with warnings.catch_warnings(action="ignore"):  # of classes that are only predicted
        balanced = metrics.balanced_accuracy_score(labels, predictions)
        f1 = metrics.f1_score(labels, predictions, average="macro")
        *rates, _, support = metrics.precision_recall_fscore_support(
            labels, predictions, average=None, zero_division=np.nan
        )
    assert (balanced_accuracy(classes), macro_f1(classes)) == pytest.approx((100 * balanced, 100 * f1))
    own = np.array([(each.precision, each.recall, each.images) for each in classes], dtype=float)
    np.testing.assert_allclose(own.T, [*100 * np.array(rates), support])


def test_the_worst_stretch_by_hand():
    right = np.ones(2000, bool)
    right[1000:1100] = False
    worst = WorstStretch()
    worst.add(right[:40], np.arange(40) >= 10)
    assert (worst.start, worst.images, worst.gain) == (0, 40, 25)
    worst.add(right[40:], np.ones(1960, bool))
    assert str(worst) == "-20.0 points on images 601 to 1,100 (80.0% against the frozen model's 100.0%)"


@given(st.integers(0, 9), st.lists(st.integers(0, 700), min_size=1, max_size=5).filter(sum))
def test_the_worst_stretch_does_not_depend_on_batches_or_on_being_stored(seed, sizes):
    outcomes = np.random.default_rng(seed).random((2, sum(sizes))) < 0.7
    worst = WorstStretch()
    for right, frozen in np.split(outcomes, np.cumsum(sizes), axis=1):
        worst.add(right.tolist(), frozen.tolist())
        worst = WorstStretch(**json.loads(json.dumps(asdict(worst))))
    length = min(STRETCH, sum(sizes))
    gains = np.convolve(1.0 * outcomes[0] - outcomes[1], np.ones(length), "valid")
    assert (worst.start, worst.gain) == (gains.argmin(), pytest.approx(100 * gains.min() / length))
    assert len(worst.latest[0]) == length


def test_the_class_table_sets_methods_side_by_side():
    labels = [0, 0, 0, 1]
    table = class_table(
        {"frozen": counted(labels, [0, 0, 1, 1]), "own": counted(labels, [0] * 4)}, ["ok", "bad"]
    )
    assert table.header[2:] == ["Recall: frozen", "Recall: own", "Precision: frozen", "Precision: own"]
    assert [[cell.text for cell in row] for row in table.rows] == [
        ["ok", "3", "66.7", "100.0", "100.0", "75.0"],
        ["bad", "1", "100.0", "0.0", "50.0", "–"],
    ]


def test_the_matrix_has_labels_in_rows_and_keeps_names_as_text():
    html = confusion_matrix(counted([0, 0, 0, 1, 1], [0, 0, 1, 1, NO_CLASS]), ['"><b>', "bad"])
    assert grid(html) == [["", '"><b>', "bad", "(other)"], ['"><b>', "2", "1", ""], ["bad", "", "1", "1"]]
    assert "<b>" not in html


def test_a_thousand_classes_keep_to_those_that_went_wrong():
    labels = np.repeat(np.arange(1000), 4)
    frozen = np.where(labels == 500, 501, labels)
    own = np.where((labels == 900) & (np.arange(4000) % 4 > 0), 17, frozen)
    confusions = {"frozen": counted(labels, frozen), "own": counted(labels, own)}
    against_frozen, alone = class_table(confusions, None, "frozen"), class_table(confusions, None)
    assert len(alone.rows) == MOST_CLASSES
    assert (against_frozen.rows[0][0].text, alone.rows[0][0].text) == ("900", "500")
    header, *rows = grid(confusion_matrix(confusions["own"], None))
    assert (len(rows), header[1:5]) == (MOST_CLASSES, ["500", "501", "900", "17"])
    assert rows[2][:5] == ["900", "", "", "1", "3"]
