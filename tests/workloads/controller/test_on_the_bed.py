"""The controller under the real Kueue, KubeRay and Trainer, with the rights that the platform gives it."""

import contextlib
import copy
import json
import sys
import threading
import time
from datetime import datetime, timedelta

import pytest

from queues.budgets import BudgetNotice
from queues.verdicts import condition
from tests.bed.fixtures import HOST, IMAGE
from tests.bed.platform import manifest
from tests.commands import until
from tests.workloads.client.test_usage import booking
from tests.workloads.controller.platform import HOME, SEARCH, ControlledPlatform, batch_job, script
from tests.workloads.controller.test_webhooks import webhook
from tests.workloads.launchers.kubernetes.rayjob.tasks import MISSING_IMAGE, cancel, event_line, reaches
from workloads.artifacts.documents import now
from workloads.controller import accounting, endings, state
from workloads.controller.settings import ENDINGS, NODES, USAGE, state_name
from workloads.errors import Reason, UnavailableError
from workloads.launchers.kubernetes import notes
from workloads.launchers.kubernetes.api import Api
from workloads.launchers.kubernetes.endpoint.names import ENDPOINT_LABEL
from workloads.launchers.kubernetes.parts import OWNER
from workloads.launchers.task import State

RECEIVER = """
import http.server, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        print("got", self.rfile.read(int(self.headers["Content-Length"])).decode(), flush=True)
        self.send_response(200)
        self.end_headers()
server = http.server.HTTPServer((sys.argv[1], int(sys.argv[2])), Handler)
print("listening", flush=True)
server.serve_forever()
"""


@pytest.fixture(scope="module")
def shared_webhook():
    with webhook() as made:
        yield made


@pytest.fixture(scope="module")
def built(bed, shared_webhook, tmp_path_factory):
    return ControlledPlatform(bed, tmp_path_factory.mktemp("controlled"), shared_webhook[0])


@pytest.fixture
def platform(bed, built, monkeypatch):
    monkeypatch.setattr(accounting, "REPLAY_SECONDS", 1)
    monkeypatch.setattr(state, "CHECKPOINT", timedelta())
    yield built
    bed.kubectl("delete", "rayjobs,trainjobs,jobs", "--all", "-A", "--wait=false")
    until(lambda: not built.ann.api.visible("Workload"), 60, every=0.2)
    built.apply()
    built.one_pass(USAGE)


@pytest.fixture
def calls(shared_webhook):
    """Gives what the webhook has been told since the test began."""
    shared_webhook[1].clear()
    return lambda *keys: [tuple(body["tuneyard"].get(key) for key in keys) for body in shared_webhook[1]]


def admitted(platform):
    """The names of the jobs that hold quota in search."""
    return {
        each["metadata"]["ownerReferences"][0]["name"]
        for each in platform.ann.api.visible("Workload")
        if condition(each, "Admitted").get("status") == "True" and not condition(each, "Finished")
    }


def stop_policy(platform):
    return platform.queue()["spec"].get("stopPolicy", "None")


def set_by_hand(platform, policy):
    patch = json.dumps({"spec": {"stopPolicy": policy}})
    platform.bed.kubectl("patch", "localqueue", "search", "-n", SEARCH, "--type=merge", "-p", patch)


def until_policy(platform, policy, after=timedelta()):
    """A pass changes nothing if Kueue has written the queue's status in the meantime."""
    until(lambda: platform.one_pass(USAGE, after=after) or stop_policy(platform) == policy, 30, every=0)


def spent(platform):
    (row,) = platform.usage(platform.ann).rows
    return row.dollars


def test_a_spent_budget_holds_the_queue_and_raising_it_lets_the_job_in(platform, calls):
    launcher = platform.ann.launcher
    platform.kube.apply(batch_job("running"))
    until(lambda: "running" in admitted(platform), 30, every=0.2)
    platform.apply(budget=0.01)
    until_policy(platform, "Hold")

    launcher.start(platform.ann.task("waiting"))
    held = reaches(launcher, "waiting", Reason.BUDGET_SPENT, "search has spent its budget of $0.01", seconds=30)
    assert (held.state, held.stuck) == (State.QUEUED, False)
    assert admitted(platform) == {"running"}

    platform.apply(budget=1e6)
    until_policy(platform, "None")
    until(lambda: "waiting" in admitted(platform), 30, every=0.2)
    assert BudgetNotice.on(platform.queue()) is None
    assert calls("team", "event") == [("search", "budget_spent")]


@pytest.mark.proof
def test_a_team_is_warned_once_and_the_hold_outlasts_up_but_not_the_month(platform, calls):
    platform.kube.apply(batch_job("earlier"))
    until(lambda: "earlier" in admitted(platform), 30, every=0.2)
    time.sleep(2)
    platform.one_pass(USAGE)
    platform.kube.remove(batch_job("earlier"))
    until(lambda: not admitted(platform), 30, every=0.2)
    platform.one_pass(USAGE)

    platform.apply(budget=spent(platform) / 0.85)
    until(lambda: platform.one_pass(USAGE) or calls("event"), 30, every=0)
    platform.one_pass(USAGE)
    assert (calls("event"), stop_policy(platform)) == ([("budget_warning",)], "None")
    assert any("80%" in warning for warning in platform.ann.launcher.check(platform.ann.task("next")))

    budget = spent(platform) * 0.99
    platform.apply(budget=budget)
    until_policy(platform, "Hold")
    platform.apply(budget=budget, again=True)
    assert stop_policy(platform) == "Hold"
    set_by_hand(platform, "None")
    until_policy(platform, "Hold")
    until_policy(platform, "None", after=timedelta(days=31))
    assert calls("event") == [("budget_warning",), ("budget_spent",)]


@pytest.mark.proof
@pytest.mark.parametrize(("before", "during"), [("Hold", None), ("HoldAndDrain", None), (None, "HoldAndDrain")])
def test_an_administrators_own_hold_stays(platform, before, during):
    def until_notice(is_there):
        until(lambda: platform.one_pass(USAGE) or bool(BudgetNotice.on(platform.queue())) == is_there, 30, every=0)

    try:
        if before:
            set_by_hand(platform, before)
        platform.apply(budget=0)
        until_notice(True)
        if during:
            set_by_hand(platform, during)
        platform.one_pass(USAGE)
        platform.apply(budget=1e6)
        until_notice(False)
        assert stop_policy(platform) == (before or during)
    finally:
        set_by_hand(platform, "None")


@pytest.mark.proof
def test_an_endpoints_engine_is_booked_under_its_name_and_stopped_when_the_budget_is_spent(platform):
    platform.kube.apply(batch_job("bot-engine-1", 2, {ENDPOINT_LABEL: "bot"}, {OWNER: "ann"}))
    platform.kube.apply(batch_job("training"))
    until(lambda: len(admitted(platform)) == 2, 30, every=0.2)
    platform.apply(budget=0)
    until_policy(platform, "Hold")
    assert len(admitted(platform)) == 2

    platform.one_pass(USAGE, after=timedelta(minutes=2))
    until(lambda: admitted(platform) == {"training"}, 30, every=0.2)
    (row,) = [row for row in platform.usage(platform.ann, by="job").rows if row.kind == "endpoint"]
    assert (row.job, row.user, row.team) == ("bot", "ann", "search")


class Clock(threading.Thread):
    """Watches Workloads from outside the controller, and adds up each job's GPU seconds by Kueue's own times."""

    def __init__(self, platform):
        super().__init__(daemon=True)
        self.api, self.done, self.seconds = platform.admin.api_in(SEARCH), threading.Event(), {}

    def run(self):
        while not self.done.wait(0.2):
            for each in self.api.visible("Workload"):
                seconds = each.get("status", {}).get("accumulatedPastExecutionTimeSeconds", 0)
                if (present := condition(each, "Admitted")).get("status") == "True":
                    seconds += (now() - datetime.fromisoformat(present["lastTransitionTime"])).total_seconds()
                self.seconds[each["metadata"]["ownerReferences"][0]["name"]] = seconds


@pytest.mark.proof
def test_usage_agrees_with_kueue_though_the_controller_is_killed_in_between(platform):
    ann, launcher, clock = platform.ann, platform.ann.launcher, Clock(platform)
    gpus = {"preempted": 2, "cancelled": 1, "deleted": 1, "unseen": 2}

    def start(name, **keys):
        launcher.start(script(ann, name, "exec sleep infinity", workers=gpus[name], **keys))
        reaches(launcher, name, Reason.RUNNING)

    clock.start()
    with platform.process():
        start("preempted", priority="low")
        start("cancelled")
        start("deleted")
        until(lambda: "deleted" in platform.gpu_seconds(), 120, every=2)
    time.sleep(75)

    # All of this happens while there is no controller.
    start("unseen")
    assert launcher.status("preempted").state is State.PREEMPTED
    time.sleep(5)
    launcher.delete("unseen", submission=launcher.status("unseen").submission)
    reaches(launcher, "preempted", Reason.RUNNING)
    platform.bed.kubectl("delete", "trainjob", "deleted", "-n", SEARCH)
    time.sleep(10)

    for seconds in (2.5, 4.5):
        with platform.process():
            time.sleep(seconds)
    with platform.process():
        for name in ("cancelled", "preempted"):
            cancel(launcher, name)
        until(lambda: not admitted(platform), 60)
        time.sleep(20)
    clock.done.set()
    platform.one_pass(NODES, "")

    booked = platform.gpu_seconds()
    print({name: (booked[name] / gpus[name], clock.seconds[name]) for name in gpus})
    for name in ("preempted", "cancelled", "deleted"):
        assert booked[name] == pytest.approx(gpus[name] * clock.seconds[name], rel=0.02)
    assert booked["unseen"] / gpus["unseen"] == pytest.approx(clock.seconds["unseen"], abs=2)
    rows = [row for row in platform.usage(ann, by="job").rows if row.job in gpus]
    assert {(row.team, row.user, row.estimated) for row in rows} == {("search", "ann", False)}
    assert [row.dollars for row in rows] == pytest.approx([booked[row.job] for row in rows])
    assert platform.usage(ann).idle is None
    assert [row.team for row in platform.usage(platform.dee).rows] == ["open"]
    whole = platform.usage(platform.admin)
    assert ([row.team for row in whole.rows], [idle.pool for idle in whole.idle]) == (["search", "open"], ["a100"])


@pytest.mark.proof
def test_a_deletion_that_the_api_server_no_longer_replays_is_timed_by_its_pods_events(platform):
    launcher, clock = platform.ann.launcher, Clock(platform)
    clock.start()
    launcher.start(script(platform.ann, "forgotten", "exec sleep infinity"))
    reaches(launcher, "forgotten", Reason.RUNNING)
    platform.one_pass(USAGE)
    time.sleep(8)
    launcher.delete("forgotten", submission=launcher.status("forgotten").submission)
    time.sleep(6)
    clock.done.set()

    saved = state.Saved(platform.admin.api_in(HOME), state_name(USAGE, SEARCH), accounting.AccountingState)
    saved.state.resource_version = "1"
    saved.save()
    platform.one_pass(USAGE)
    assert platform.gpu_seconds()["forgotten"] == pytest.approx(clock.seconds["forgotten"], abs=2)


@pytest.mark.proof
def test_bookings_wait_out_a_store_that_refuses_them(platform):
    platform.one_pass(USAGE)
    secret = manifest("v1", "Secret", "tuneyard-store", HOME)
    keys = platform.kube.get(secret)["data"]
    wrong = platform.bed.azurite_outside.replace("AccountKey=", "AccountKey=AAAA")
    platform.kube.apply(secret | {"stringData": dict.fromkeys(keys, wrong)})
    try:
        platform.kube.apply(batch_job("in-the-dark"))
        until(lambda: admitted(platform), 30, every=0.2)
        time.sleep(2)
        platform.one_pass(USAGE)
        platform.kube.remove(batch_job("in-the-dark"))
        until(lambda: not admitted(platform), 30, every=0.2)
        platform.one_pass(USAGE)
        assert "in-the-dark" not in platform.gpu_seconds()
    finally:
        platform.apply(again=True)
    platform.one_pass(USAGE)
    assert platform.gpu_seconds()["in-the-dark"] >= 2


def test_bookings_that_have_outgrown_their_configmap_still_reach_the_store(platform):
    saved = state.Saved(platform.admin.api_in(HOME), state_name(USAGE, SEARCH), accounting.AccountingState)
    waiting = saved.state.books.unsaved.bookings["old"] = booking(-9000, -8999, owner="")
    waiting.holder.owner = "x" * (2**20 - len(saved.state.model_dump_json()) - 50)
    saved.save()
    platform.kube.apply(batch_job("one-too-many"))
    until(lambda: admitted(platform), 30, every=0.2)
    until(lambda: platform.one_pass(USAGE) or "one-too-many" in platform.gpu_seconds(), 10, every=0)
    assert [row.gpu_hours for row in platform.usage(platform.ann, until=waiting.end).rows] == [4]


def test_a_doomed_job_is_ended_though_its_node_does_not_answer_for_its_log(platform, monkeypatch):
    def unanswered(*_, **__):
        raise UnavailableError("no answer")

    launcher = platform.ann.launcher
    launcher.start(platform.ann.task("silent", target="trainjob", image="Not/An:Image:Name"))
    reaches(launcher, "silent", Reason.IMAGE_PULL_FAILED, seconds=60)
    monkeypatch.setattr(Api, "log", unanswered)
    until(lambda: platform.one_pass(ENDINGS) or not admitted(platform), 30, every=0.2)
    assert launcher.status("silent").reason is Reason.IMAGE_PULL_FAILED


def test_a_job_that_can_never_start_is_ended_and_announced_once_beside_malformed_objects(platform, calls):
    launcher = platform.ann.launcher
    odd = copy.deepcopy(launcher.manifests(platform.ann.task("a-malformed", target="trainjob")))
    odd[-1]["metadata"]["annotations"]["tuneyard.io/startup-minutes"] = "soon"
    odd[-1]["spec"]["trainer"].pop("resourcesPerNode")
    note = manifest("v1", "ConfigMap", "b-ended", SEARCH)
    note["metadata"]["labels"] = {notes.ENDED_LABEL: "failed"}
    platform.kube.apply(note)
    platform.kube.apply(odd[-2])
    until(lambda: created(platform, odd[-1]), 30, every=0.2)
    launcher.start(platform.ann.task("nine", workers=9))
    waiting = reaches(launcher, "nine", Reason.NEVER_ADMISSIBLE, seconds=30)

    platform.one_pass(ENDINGS)
    assert launcher.status("nine").state is State.QUEUED
    for _ in range(2):
        platform.one_pass(ENDINGS, after=endings.KEEP_INADMISSIBLE)
    ended = launcher.status("nine")
    assert (ended.state, ended.reason, ended.verdict) == (State.FAILED, Reason.NEVER_ADMISSIBLE, waiting.verdict)
    assert calls("job", "reason") == [("nine", Reason.NEVER_ADMISSIBLE)]


def created(platform, job):
    """Trainer's webhook may not have seen the job's runtime yet."""
    with contextlib.suppress(AssertionError):
        return platform.bed.kubectl("create", "-f", "-", stdin=json.dumps(job))


@pytest.mark.proof
def test_jobs_that_miss_their_deadline_are_ended_at_their_first_attempt(platform, calls):
    launcher, late = platform.ann.launcher, {"startup_minutes": 0.4}
    platform.bed.kubectl("cordon", "node2")
    try:
        with platform.process():
            launcher.start(platform.ann.task("late-ray", retries=2, **late))
            launcher.start(script(platform.ann, "late-train", "true", **late))
            until(lambda: len(calls("job")) == 2, 120)
    finally:
        platform.bed.kubectl("uncordon", "node2")
    until(lambda: not admitted(platform), 60)
    assert sorted(calls("job", "reason")) == [(name, Reason.STARTUP_TIMEOUT) for name in ("late-ray", "late-train")]
    for name in ("late-ray", "late-train"):
        status = launcher.status(name)
        assert (status.state, status.reason) == (State.FAILED, Reason.STARTUP_TIMEOUT)
        assert "waiting for a node" in status.verdict
        assert "attempt" not in status.verdict


@pytest.mark.proof
def test_a_job_whose_submitter_finds_no_node_is_ended_though_kuberay_would_wait_for_ever(platform, calls):
    launcher = platform.ann.launcher
    platform.bed.kubectl("cordon", "node1")
    try:
        with platform.process():
            launcher.start(platform.ann.task("unsubmitted", image=IMAGE, workers=0, startup_minutes=2))
            until(lambda: platform.bed.get("jobs", "-n", SEARCH)["items"], 120, every=2)
            until(lambda: calls("job"), 150, every=2)
    finally:
        platform.bed.kubectl("uncordon", "node1")
    until(lambda: not admitted(platform), 60)
    assert calls("job", "reason") == [("unsubmitted", Reason.STARTUP_TIMEOUT)]
    assert "pool=heads" in launcher.status("unsubmitted").verdict


@pytest.mark.proof
def test_ended_jobs_are_announced_lose_their_secret_and_a_day_later_leave_only_their_status_and_log(platform, calls):
    ann, launcher = platform.ann, platform.ann.launcher
    error = event_line("error", reason="invalid_input", message="no rows")
    launcher.start(script(ann, "good", "echo héllo", {"HF_TOKEN": "hush"}))
    launcher.start(script(ann, "bad", f"echo '{error}'; exit 2"))
    before = {
        name: reaches(launcher, name, why) for name, why in [("good", Reason.SUCCEEDED), ("bad", Reason.INVALID_INPUT)]
    }
    logs = {name: list(launcher.logs(name, follow=False)) for name in before}
    assert "héllo" in logs["good"]

    def left(kinds):
        found = platform.bed.get(kinds, "-n", SEARCH, "-l", "tuneyard.io/job in (good, bad)")["items"]
        return sorted(each["metadata"]["name"] for each in found)

    assert len(left("secrets")) == 1
    platform.one_pass(ENDINGS)
    assert (left("secrets"), left("trainjobs")) == ([], ["bad", "good"])
    for _ in range(2):
        platform.one_pass(ENDINGS, after=endings.KEEP_ENDED)
    kinds = "trainjobs,trainingruntimes,pods,configmaps,networkpolicies"
    until(lambda: left(kinds) == ["bad-ended", "good-ended"], 60)
    assert {name: launcher.status(name) for name in before} == before
    assert {name: list(launcher.logs(name, follow=False)) for name in before} == logs
    assert sorted(calls("job", "event")) == [("bad", "job_failed"), ("good", "job_succeeded")]

    launcher.start(script(ann, "bad", "true"))
    reaches(launcher, "bad", Reason.SUCCEEDED)


def test_the_controller_can_start_no_pod_and_read_no_teams_secret_and_no_team_can_reach_it(platform):
    own = Api(SEARCH, kubeconfig=platform.kubeconfig)
    assert not any(own.allows(verb, kind) for verb in ("create", "patch") for kind in ("Pod", "RayJob", "TrainJob"))
    assert not any(own.allows(verb, "Secret") for verb in ("get", "list", "create", "patch"))
    for theirs in (person.api_in(HOME) for person in (platform.ann, platform.dee)):
        assert not any(theirs.allows(verb, kind) for verb in ("get", "patch") for kind in ("ConfigMap", "Secret"))


@pytest.mark.proof
def test_as_the_platforms_pod_it_frees_the_quota_of_an_unpullable_image_and_says_why_once(platform):
    bed, launcher, outside = platform.bed, platform.ann.launcher, platform.webhook
    (clock := Clock(platform)).start()
    platform.one_pass(ENDINGS)  # whatever earlier tests have left is announced to their webhook
    bed.start("webhook", [sys.executable, "-c", RECEIVER, HOST, "18099"], ready="listening")
    try:
        platform.webhook = f"http://{HOST}:18099/hush"
        platform.apply(as_pod=True)
        bed.kubectl("rollout", "status", "-n", HOME, "deployment/tuneyard-controller", "--timeout=180s")
        submitted = time.monotonic()
        launcher.start(platform.ann.task("unpullable", workers=4))
        until(lambda: admitted(platform), 30)
        until(lambda: not admitted(platform), 180 - (time.monotonic() - submitted), every=2)
        print(f"The quota was free after {time.monotonic() - submitted:.0f} s")
        time.sleep(12)

        lines = (bed.state / "log/webhook.log").read_text().splitlines()
        (body,) = [json.loads(line.removeprefix("got ")) for line in lines if line.startswith("got ")]
        assert f"cannot pull the image {MISSING_IMAGE}" in body["text"]
        status = launcher.status("unpullable")
        assert (status.state, status.reason) == (State.FAILED, Reason.IMAGE_PULL_FAILED)
        (pod,) = bed.get("pods", "-n", HOME)["items"]
        assert (pod["spec"]["nodeName"], pod["status"]["containerStatuses"][0]["restartCount"]) == ("node1", 0)
        log = bed.kubectl("logs", "-n", HOME, "deployment/tuneyard-controller")
        print(log)
        assert "hush" not in log
        assert f"{SEARCH}/unpullable" in log
    finally:
        clock.done.set()
        bed.kubectl("delete", "deployment", "-n", HOME, "--all", "--cascade=foreground")
        bed.stop("webhook")
        platform.webhook = outside
        platform.apply()
    assert platform.gpu_seconds()["unpullable"] == pytest.approx(4 * clock.seconds["unpullable"], rel=0.02)
