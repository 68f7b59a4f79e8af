import numpy as np
import pytest

from workloads.artifacts.results import Manifest, Metric, ScorerFailures
from workloads.config.job import Job
from workloads.data.example import Case, Example, ValidationSet
from workloads.data.row import Row
from workloads.errors import Reason
from workloads.evaluation import metrics
from workloads.evaluation.scoring import Scorers
from workloads.trainer.contract import EvaluationResults

CODE = {"a.py": "def number(answer, row): return float(answer)"}
SCORERS = ["a.py:number"]


def compared(before, after, loss=1.0, cut_off=(0, 0), **keys):
    """A job whose scorer fails on any answer that is no number, and its comparison of two lists of answers."""
    job = Job(scorers=SCORERS, **keys)
    cases = [Case([1], 1, Row(f"line {n}", [{"role": "user", "content": "?"}])) for n in range(len(after))]
    validation = ValidationSet([Example(np.array([1, 2]), np.array([False, True]))], cases)
    old, new = (list(range(count)) for count in cut_off)
    results = EvaluationResults(2.0, before, cut_off=old), EvaluationResults(loss, after, cut_off=new)
    return job, metrics.compare(job, validation, *results, Scorers(SCORERS, CODE))


def test_failures_are_counted_and_left_out_of_the_mean_and_hold_the_result_back():
    job, comparison = compared(["-3", "-3", "-3"], ["-4", "oops", "oops"])
    assert comparison.metrics["number"] == Metric(before=-3, after=-4)
    assert comparison.counts.scorer_failures == {"number": ScorerFailures(before=0, after=2)}
    assert comparison.answers[1]["scores"] == {"number": {"before": -3, "after": None}}
    assert metrics.objection(job, comparison).reason == Reason.SCORER_FAILED


def test_a_scorer_that_fails_only_before_training_has_no_value_there_and_holds_nothing_back():
    job, comparison = compared(["oops"], ["1"])
    assert comparison.metrics["number"] == Metric(before=None, after=1)
    assert metrics.objection(job, comparison) is None


def test_a_reward_does_not_count_as_improved_over_failures():
    job, comparison = compared(["oops", "0"], ["1", "1"], method="grpo")
    assert metrics.objection(job, comparison).reason == Reason.SCORER_FAILED


def test_a_higher_reward_is_held_back_if_the_model_has_unlearned_how_to_stop():
    def objection(*cut_off):
        return metrics.objection(*compared(["0"] * 8, ["1"] * 8, cut_off=cut_off, method="grpo"))

    assert "4 of 8 answers reached the token limit, and 1 did before" in objection(1, 4).text
    assert (objection(0, 2), objection(8, 8)) == (None, None)


def test_a_requirement_is_not_met_by_the_answers_that_happened_to_be_scored():
    assert metrics.unmet(*compared(["0", "0"], ["1", "oops"], require=["number>=1"]))
    assert not metrics.unmet(*compared(["0", "0"], ["1", "oops"], require=["loss<2"]))


def test_a_failure_is_no_reward():
    assert [metrics.reward(Scorers(SCORERS, CODE), answer, Row("line 1")) for answer in ("2", "oops")] == [2, None]


@pytest.mark.parametrize(("loss", "reason"), [(3.0, Reason.NOT_IMPROVED), (1.0, Reason.REQUIREMENT_NOT_MET)])
def test_an_objection_has_its_reason_also_in_a_manifest_that_stored_only_the_text(loss, reason):
    job, comparison = compared(["0"], ["0"], loss, require=["number>0"])
    objection = metrics.objection(job, comparison)
    figures = {"eval_loss": {"before": 2, "after": loss}, "metrics": comparison.metrics, "objection": objection.text}
    manifest = Manifest(
        name="old",
        submitted="2026-01-01T00:00:00Z",
        base={"model": "base", "revision": None, "layers": {}},
        settings={"method": "lora"},
        libraries={},
        results=figures | {"steps": 1, "rows_per_second": 1, "precision": "fp32", "device": "cpu", "answers": []},
        files={},
    )
    assert (objection.reason, manifest.objection_reason) == (reason, reason)
