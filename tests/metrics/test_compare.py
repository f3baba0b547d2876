import numpy as np
import pytest
import scipy.stats
from pytest import approx

from mhr.errors import UserError
from mhr.metrics import compare, qa, qg


def answered(outcomes, copies=1):
    """One group for each outcome, of `copies` equal rows."""
    return [
        {"id": f"{i}-{c}", "group": str(i), "answers": ["x" if right else "y"], "gold": [["x"]]}
        for i, right in enumerate(outcomes)
        for c in range(copies)
    ]


def test_interval_agrees_with_scipy():
    outcomes = np.random.default_rng(0).random(400) < 0.3
    expected = scipy.stats.bootstrap([100.0 * outcomes], np.mean, method="percentile", rng=0)
    interval = qa.summarize(answered(outcomes))["intervals"]["em"]
    assert interval == approx(list(expected.confidence_interval), abs=0.5)


def test_interval_depends_on_groups_not_on_rows_or_their_order():
    outcomes = np.random.default_rng(1).random(50) < 0.5
    interval = qa.summarize(answered(outcomes))["intervals"]["em"]
    assert qa.summarize(answered(outcomes, copies=10)[::-1])["intervals"]["em"] == approx(interval)


def test_one_group_has_no_interval():
    rows = answered([True], copies=5)
    assert qa.summarize(rows)["intervals"] == {}
    result = compare.paired("qa", rows, answered([False], copies=5))["em"]
    assert result == {"difference": 100, "interval": None, "p": None}


@pytest.mark.parametrize(("wins", "losses"), [(3, 0), (12, 4), (20, 18), (2, 14)])
def test_p_agrees_with_the_exact_sign_test(wins, losses):
    a = [True] * wins + [False] * losses + [True, False] * 20
    b = [False] * wins + [True] * losses + [True, False] * 20
    result = compare.paired("qa", answered(a, copies=3), answered(b, copies=3)[::-1])["em"]
    assert result["difference"] == approx(100 * (wins - losses) / len(a))
    assert result["p"] == approx(scipy.stats.binomtest(wins, wins + losses).pvalue, abs=0.025)
    expected = scipy.stats.bootstrap(
        [100.0 * np.array(a) - 100.0 * np.array(b)], np.mean, method="percentile", rng=0
    )
    assert result["interval"] == approx(list(expected.confidence_interval), abs=100 / len(a) + 0.1)


def test_paired_corpus_bleu():
    references = [f"who made film number {i} ?" for i in range(30)]
    a = [{"id": r, "reference": r, "prediction": r, "oracle_prediction": r} for r in references]
    b = [{"id": r, "reference": r, "prediction": r[4:]} for r in references]
    results = compare.paired("qg", a, b)
    assert results["bleu4"]["difference"] == approx(100 - qg.summarize(b, meteor=False)["bleu4"])
    assert results["bleu4"]["p"] < 0.001
    assert "oracle_bleu4" not in results
    assert compare.paired("qg", b, b)["bleu4"] == {"difference": 0, "interval": [0, 0], "p": 1}


def test_runs_on_other_questions_are_refused():
    rows = answered([True, False])
    with pytest.raises(UserError, match="'1-0'"):
        compare.paired("qa", rows, rows[:1])
    with pytest.raises(UserError, match="repeated"):
        compare.paired("qa", rows, rows * 2)
    with pytest.raises(UserError, match="same references"):
        compare.paired("qa", rows, [row | {"gold": [["z"]]} for row in rows])


def test_mean_and_spread_over_seeds():
    runs = [{"count": 9, "em": 10.0, "f1": 5.0}, {"em": 20.0, "by_type": {}}, {"em": 60.0}]
    assert compare.over_seeds(runs) == {
        "em": {"mean": 30, "std": approx(700**0.5), "runs": 3},
        "f1": {"mean": 5, "std": None, "runs": 1},
    }
