"""Cases that the bed's Kueue is not set up for. Those that it is are in tests/workloads/launchers/."""

from decimal import Decimal

from queues import queue_manifests
from queues.ledger import Ledger, Never, PodSet
from queues.verdicts import Backlog, Outlook, Verdict, explain
from tests.queues.pools import pool

GPU = "nvidia.com/gpu"


def two_teams():
    objects = queue_manifests([pool()], {"team-a": {"a100": 4}, "team-b": {"a100": 4}}, "ray")
    return [each for each in objects if each["kind"] == "ClusterQueue"]


def gpu_quota(queue):
    return queue["spec"]["resourceGroups"][0]["flavors"][0]["resources"][-1]


def never(gpus, queues, cohorts=()):
    return Ledger(queues, cohorts=cohorts).never("team-a-cq", [PodSet({GPU: Decimal(gpus)})])


def workload(name="mine", created="2026-01-02", conditions=(), **spec):
    metadata = {"name": name, "uid": name, "creationTimestamp": created}
    listed = [dict(zip(["type", "status", "reason", "message"], each, strict=True)) for each in conditions]
    return {
        "metadata": metadata,
        "spec": {"queueName": "team-a", "podSets": [], **spec},
        "status": {"conditions": listed},
    }


def pending(message):
    return ("QuotaReserved", "False", "Pending", f"couldn't assign flavors to pod set workers: {message}")


def test_a_job_larger_than_the_cohort_is_refused():
    assert never(8, two_teams()) is None
    assert never(9, two_teams()) == Never(resource=GPU, wanted=9, most=8)


def test_borrowing_and_lending_limits_bound_what_can_ever_fit():
    ours, theirs = two_teams()
    gpu_quota(theirs)["lendingLimit"] = "3"
    assert never(8, [ours, theirs]).most == 7
    gpu_quota(ours)["borrowingLimit"] = "1"
    assert never(8, [ours, theirs]).most == 5


def test_a_cohorts_own_quota_counts_and_a_tree_of_cohorts_is_left_to_kueue():
    cohort = {
        "metadata": {"name": "shared-cohort"},
        "spec": {"resourceGroups": two_teams()[0]["spec"]["resourceGroups"]},
    }
    assert never(13, two_teams(), [cohort]).most == 12
    cohort["spec"]["parentName"] = "company"
    assert never(13, two_teams(), [cohort]) is None


def test_the_older_api_names_its_cohort_otherwise():
    queues = two_teams()
    for queue in queues:
        queue["spec"]["cohort"] = queue["spec"].pop("cohortName")
    assert never(9, queues).most == 8


def test_someone_who_may_not_read_the_queues_still_gets_kueues_numbers():
    message = (
        f"insufficient quota for {GPU} in flavor gpu, previously considered podsets requests (8) "
        "+ current podset request (8) > maximum capacity (8)"
    )
    verdict = explain(workload(conditions=[pending(message)]), Backlog([]), Ledger([]))
    assert verdict.outlook is Outlook.NEVER
    assert verdict.text.startswith("can never start: needs 16 GPUs, the queue has 8")


def test_one_flavor_that_is_only_busy_means_a_wait_and_earlier_jobs_are_named():
    message = (
        f"insufficient quota for {GPU} in flavor t4, previously considered podsets requests (0) + current podset "
        f"request (4) > maximum capacity (2), insufficient unused quota for {GPU} in flavor a100, 2 more needed"
    )
    others = [workload("earlier", "2026-01-01"), workload("later", "2026-01-03"), workload("urgent", priority=9)]
    verdict = explain(workload(conditions=[pending(message)]), Backlog(others), Ledger([]))
    assert verdict.text == "waiting for 2 more GPUs in team-a, behind jobs urgent, earlier"


def test_a_job_that_is_admitted_between_two_reads_does_not_wait_behind_itself():
    admitted = workload(conditions=[("QuotaReserved", "True", "QuotaReserved", "")])
    admitted["status"]["admission"] = {"clusterQueue": "team-a-cq"}
    assert explain(workload(), Backlog([admitted]), Ledger([])).text == "queued in team-a"


def test_a_preemptor_from_another_namespace_is_named_by_its_queue():
    message = "Preempted to accommodate a workload (UID: u, JobUID: j) due to reclamation within the cohort; "
    message += "preemptor path: /shared-cohort/team-b-cq; preemptee path: /shared-cohort/team-a-cq"
    verdict = explain(workload(conditions=[("Evicted", "True", "Preempted", message)]), Backlog([]), Ledger([]))
    assert verdict == Verdict(Outlook.EVICTED, "preempted by team-b", waiting="queued in team-a")


def test_an_eviction_for_slow_pods_is_no_failure():
    verdict = explain(workload(conditions=[("Evicted", "True", "PodsReadyTimeout", "")]), Backlog([]), Ledger([]))
    assert verdict.outlook is Outlook.EVICTED
    assert "not ready within Kueue's limit" in verdict.text
