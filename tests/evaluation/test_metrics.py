"""The figures against scikit-learn and SciPy, and the intervals against their promise."""

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn import metrics as sk

from fastdg.evaluation import intervals
from fastdg.evaluation.criterion import Criterion
from fastdg.evaluation.metrics import Answers, coverage_curve, pooled_figures, reliability

pytestmark = pytest.mark.filterwarnings("ignore:y_pred contains classes")


def answers_of(truth, predicted, classes, logits=None):
    zeros = np.zeros(len(truth), int)
    return Answers(["d"], classes, zeros, zeros, truth, predicted, zeros, logits, zeros[:, None])


def drawn(rng, count):
    """Class 3 is never predicted, class 4 has no image, and class 5 has neither."""
    truth = rng.choice(4, count, p=[0.55, 0.25, 0.1, 0.1])
    is_right = (rng.random(count) < 0.75) & (truth != 3)
    return answers_of(truth, np.where(is_right, truth, rng.choice([0, 1, 2, 4], count)), 6)


@pytest.mark.parametrize("seed", range(3))
def test_the_figures_are_scikit_learns(seed):
    answers = drawn(np.random.default_rng(seed), 200)
    pair, counts = (answers.truth, answers.predicted), answers.counts()
    precision, recall, f1, images = sk.precision_recall_fscore_support(*pair, labels=range(6), zero_division=np.nan)
    np.testing.assert_allclose(
        [counts.precision, counts.recall, counts.f1, counts.images], [precision, recall, f1, images]
    )
    assert pooled_figures(answers) == pytest.approx(
        {"balanced_accuracy": sk.balanced_accuracy_score(*pair), "macro_f1": sk.f1_score(*pair, average="macro")}
    )


def test_several_labels_by_hand():
    truth, logits = np.array([[1, 0, 0], [0, 1, 0], [1, 1, 0], [0, 0, 0]], bool), np.zeros((4, 3)) - 1
    logits[:, :2] = [[3, -2], [2, 5], [1, -1], [-1, -3]]
    answers = answers_of(truth, logits >= 0, 3, logits)
    assert answers.right.tolist() == [True, False, False, True]
    expected = {"mean_average_precision": ((1 + 2 / 3) / 2 + 1) / 2, "macro_f1": (4 / 5 + 2 / 3) / 2}
    assert pooled_figures(answers) == pytest.approx(expected)


def test_calibration_error_by_hand():
    confidence, right = np.array([1, 0.96, 0.5, 0.52, 0.2]), np.array([True, False, True, True, False])
    assert reliability(confidence, right).error == pytest.approx((2 * 0.48 + 2 * 0.49 + 0.2) / 5)


def test_a_curve_does_not_part_equal_confidences():
    confidence, right = np.array([0.5, 1, 1, 0.7]), np.array([True, True, False, True])
    assert coverage_curve(confidence, right, 100) == [(1, 2, 1), (0.7, 3, 2), (0.5, 4, 3)]


@pytest.mark.parametrize(("hits", "count"), [(0, 1), (1, 1), (3, 10), (49, 49), (999, 1000)])
def test_a_shares_interval_is_scipys(hits, count):
    assert intervals.of_share(hits / count, count) == pytest.approx(tuple(binomtest(hits, count).proportion_ci()))


@pytest.mark.slow
def test_the_intervals_hold_the_truth_about_as_often_as_they_say():
    rng = np.random.default_rng(0)
    whole = drawn(rng, 10**6)
    truth, hits, widths = pooled_figures(whole) | {"f1": whole.counts().f1[1]}, [], []
    for _ in range(200):
        answers = drawn(rng, 300)
        counts, bounds = answers.counts(), intervals.by_jackknife(pooled_figures, answers)
        bounds["balanced_accuracy"] = intervals.of_mean_share(counts.right, counts.images)
        bounds["f1"] = intervals.of_f1(counts)[1]
        hits.append([low <= truth[name] <= high for name, (low, high) in bounds.items()])
        widths.append([high - low for low, high in bounds.values()])
    assert (np.mean(hits, axis=0) >= 0.92).all() and (np.mean(widths, axis=0) < 0.2).all()


@pytest.mark.parametrize(
    ("sizes", "recalls"),
    [([400] * 9 + [20], [0.98] * 9 + [0.5]), ([200] * 8 + [10] * 2, [0.97] * 8 + [0.5] * 2), ([5] * 40, [0.95] * 40)],
)
def test_the_interval_of_a_mean_holds_when_the_rare_classes_are_the_weak_ones(sizes, recalls):
    draws = np.random.default_rng(0).binomial(sizes, recalls, (1000, len(sizes)))
    low, high = np.transpose([intervals.of_mean_share(hits, np.array(sizes)) for hits in draws])
    assert np.mean((low <= np.mean(recalls)) & (np.mean(recalls) <= high)) >= 0.93 and np.mean(high - low) < 0.1


def test_a_figure_that_no_group_changes_is_not_certain():
    answers = drawn(np.random.default_rng(0), 40)
    ((low, high),) = intervals.by_jackknife(lambda some: {"error": 0.3 + some.rows[0] / 1e4}, answers).values()
    assert (low, high) == pytest.approx(tuple(binomtest(12, 40).proportion_ci()))


def test_a_small_domain_has_a_small_say():
    sizes, accuracies = [500, 80, 5], [0.9, 0.8, 0.2]

    def score(select_by, full_weight_at):
        criterion = Criterion(select_by, full_weight_at)
        return criterion.score(accuracies, criterion.weights(sizes), 0.4, {"macro_f1": 0.3})

    mean = (0.9 + 0.8 + 0.1 * 0.2) / 2.1
    assert [score("accuracy", 1), score("accuracy", 50)] == pytest.approx([1.9 / 3, mean])
    assert [score("worst_domain", 1), score("worst_domain", 50)] == pytest.approx([0.2, 0.1 * 0.2 + 0.9 * mean])
    assert [score("loss", 1), score("macro_f1", 1)] == [-0.4, 0.3]
