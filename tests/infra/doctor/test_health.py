"""What `doctor` says of a queue that is held."""

from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from infra.doctor import health
from queues.budgets import BudgetNotice
from tests.infra.platforms import existing, plan_of

SPENT = BudgetNotice("search", 100, True, datetime(2026, 3, 9, tzinfo=UTC))


@pytest.mark.parametrize(
    ("policy", "annotations", "text"),
    [
        ("None", {}, "admits jobs"),
        ("Hold", {}, "is held by an administrator"),
        ("Hold", SPENT.annotations(), str(SPENT)),
    ],
)
def test_held_queue_is_not_said_to_admit_jobs(tmp_path, policy, annotations, text):
    def live(manifest):
        if manifest["kind"] != "LocalQueue":
            return manifest | {"status": {"conditions": [{"type": "Active", "status": "True"}]}}
        return manifest | {"metadata": {"annotations": annotations}, "spec": manifest["spec"] | {"stopPolicy": policy}}

    plan = plan_of(tmp_path, existing(teams={"search": {"gpus": 8}}))
    *_, queue = health._objects(plan, SimpleNamespace(get=live))
    assert (queue.subject, queue.text, queue.fix) == ("queue search-cq", text, None)
