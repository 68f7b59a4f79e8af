"""One endpoint's life on the bed, with the real vLLM, the built-in store, and a member's own login.

Team search has 4 GPUs, and could borrow 2 more. The base model is in the store, so the gateway sends it to the engine.
"""

import contextlib
import json
import os
import subprocess
from base64 import b64decode
from datetime import UTC, datetime
from pathlib import Path

import httpx2
import pytest
from openai import APIConnectionError, APIStatusError, OpenAI

from infra.plan import seaweed
from infra.store_keys import apply_keys
from queues.budgets import BudgetNotice
from tests import readme
from tests.bed import teams
from tests.bed.relay import Relay
from tests.bed.vllm_image import vllm_image
from tests.commands import PROGRAM, document, until
from tests.infra.k3s.store_image import store_image
from tests.workloads.serving.results import ANSWERS, steady_requests, streamed_answer, whole_answer
from workloads.artifacts import documents
from workloads.artifacts.aliases import Alias, Verdict
from workloads.artifacts.results import ResultFolder
from workloads.client import Client, endpoints, names
from workloads.config.kinds import KINDS
from workloads.errors import InputError, Reason
from workloads.launchers.kubernetes.endpoint.names import ENGINE, GATEWAY, selector
from workloads.launchers.task import State as JobState
from workloads.serving.engine import EngineSpec
from workloads.serving.settings import KEY_VARIABLE, GatewaySettings, State
from workloads.serving.vllm import KEY_VARIABLE as ENGINE_KEY
from workloads.storage.store import open_store

pytestmark = [pytest.mark.proof, pytest.mark.operators("kueue", "kuberay")]

NAME, NAMESPACE, RESULTS = "bot", "ray-search", ("agrees", "denies", "@prod")


class Member:
    """Someone who runs commands, and has a Python client beside them."""

    def __init__(self, bed, person):
        self._bed, self.person, self._environ = bed, person, {"KUBECONFIG": str(person.kubeconfig)}
        self.store = open_store(person.record.store, person.launcher.store_access())
        self.client = Client(platform=person.folder / ".tuneyard", environ=self._environ)

    def cli(self, *arguments, stdin=None, **variables):
        options = {"cwd": self.person.folder, "env": os.environ | self._environ | variables, "input": stdin}
        return subprocess.run(self._bed.inside(*PROGRAM, *arguments), capture_output=True, text=True, **options)

    def start(self, *results, name=None, force=False, key="", **keys):
        """Starts an endpoint whose gateway never runs."""
        environ, settings = self._environ | {KEY_VARIABLE: key}, {"name": name, "image": "localhost/absent:bed"}
        client = Client(settings | keys, platform=self.person.folder / ".tuneyard", environ=environ)
        served = GatewaySettings(store=client.job.store, results=list(results))
        return endpoints.start(client.job, client._destination, served, EngineSpec(model="/in/pods"), force=force)

    def point(self, name):
        Alias(self.store, "prod").offer(ResultFolder(self.store, name), "ann", lambda _: Verdict(True, "a test"))

    def pod(self, role):
        found = self.person.api.visible("Pod", labelSelector=selector(NAME, role))
        return next((pod for pod in found if "deletionTimestamp" not in pod["metadata"]), None)

    def gpus(self):
        (queue,) = self.client.queues()
        return {"used": queue.used, "borrowed": queue.borrowed}


@pytest.fixture(scope="module")
def platform(bed, tmp_path_factory):
    made = teams.SharedPlatform(bed, tmp_path_factory.mktemp("endpoint"))
    made.apply(teams.document({"store_image": store_image(bed)}, addons={}))
    apply_keys(made.kube, made.plan)
    yield made
    bed.kubectl("delete", "rayjobs", "--all", "--namespace", NAMESPACE, "--wait=false")
    bed.kubectl("delete", "deployments", "--all", "--namespace", NAMESPACE)
    bed.kubectl("delete", "statefulset", seaweed.NAME, "--namespace", "ray")


@pytest.fixture(scope="module")
def ann(bed, platform, trained):
    """Her team's store has the base model and its adapters, and @prod points at "agrees"."""
    member = Member(bed, platform["ann"])
    documents.upload(member.store, "base", trained.base)
    for name, original in {"agrees": "agrees", "denies": "denies", "impostor": "impostor", "twin": "agrees"}.items():
        documents.upload(member.store, f"lora/{name}", trained.folder / "lora" / original)
        manifest = json.loads(member.store.read(key := f"lora/{name}/manifest.json")) | {"name": name}
        manifest["base"]["model"] = member.store.url_of("base")
        member.store.write(key, json.dumps(manifest).encode())
    member.point("agrees")
    return member


@pytest.fixture(scope="module")
def serve(bed, ann):
    image = vllm_image(bed)
    return lambda *more, results=RESULTS: ann.cli("serve", *results, "--name", NAME, "--engine-image", image, *more)


@pytest.fixture(scope="module")
def endpoint(ann, serve):
    ran = serve("--detach", "--json")
    found = ann.client.endpoint(NAME)
    assert ran.returncode == 0, "\n".join([ran.stderr, *(found.logs() if found else ())])
    assert found.key() not in ran.stdout + ran.stderr
    return found


@pytest.fixture(scope="module")
def openai(ann, endpoint):
    """The official client, through the tunnel. It repeats no request."""
    with ann.client.serve(name=NAME) as connection:
        yield OpenAI(base_url=connection.url, api_key=connection.key, max_retries=0)


@pytest.fixture(scope="module")
def firewall(bed):
    """Enforces the NetworkPolicies from its first use on."""
    with bed.firewall():
        yield


def refusal(openai):
    """Returns the code of the 503 that a request gets, or None if it is answered."""
    try:
        assert whole_answer(openai, "denies") == ("denies", ANSWERS["denies"])
    except APIStatusError as error:
        assert error.status_code == 503 and int(error.response.headers["Retry-After"]) > 0
        return error.code
    except APIConnectionError:
        return "no connection"
    return None


def command_lines(bed):
    """Yields the arguments of each process on the bed's nodes."""
    for node in ("node1", "node2"):
        for path in Path("/proc", (bed.state / "pid" / node).read_text().strip(), "root/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                yield path.read_text(errors="replace")


def codes_until_it_answers(openai):
    codes = []

    def answers():
        codes.append(refusal(openai))
        return codes[-1] is None

    until(answers, 300, every=1)
    return set(codes[:-1])


def test_a_dry_run_creates_nothing_and_what_could_never_run_is_refused(ann, serve):
    before = ann.client.endpoints()
    kinds = [each["kind"] for each in document(serve("--dry-run", "--json"))["items"]]
    assert kinds == ["Deployment", "Service", "NetworkPolicy", "Secret", "Secret", "ConfigMap", "Job"]
    for options, reason in [({"gpus": 5}, Reason.NEVER_ADMISSIBLE), ({"gpus": 3}, Reason.INVALID_INPUT)]:
        with pytest.raises(InputError) as raised, ann.client.serve("agrees", name="never", **options):
            pass
        assert raised.value.reason is reason
    assert len(ann.client.endpoints()) == len(before)


def test_serve_again_reconnects_extends_or_changes_and_drops_no_result_unasked(ann):
    first = ann.start("@a")
    assert (first.name, ann.start("@a").summary.revision) == ("serve-a", first.summary.revision)
    assert ann.start("@a", "b").id == first.id
    assert ann.start("b").settings.results == ["@a", "b"]
    other = ann.start("@a", "c")
    assert other.name == "serve-a-2"
    changed = ann.start("c", name=first.name)
    assert (changed.id, changed.settings.results, changed.key()) == (first.id, ["c"], first.key())
    assert ann.person.api.lacks(*first.summary.parts[0])
    for each in (changed, other):
        each.cancel()


def test_only_a_command_with_its_name_and_its_results_changes_an_endpoints_flags(ann):
    first, command = ann.start("@a", memory="8Gi"), "serve @a --name serve-a --queue search --memory 8Gi"
    assert ann.start("@a").summary == first.summary and first.status().command == command
    for attempt in [
        lambda: ann.start("@a", memory="9Gi"),
        lambda: ann.start("@a", force=True),
        lambda: ann.start("@a", "b"),
        lambda: ann.client.serve(name=first.name, idle_minutes=0).__enter__(),
        lambda: ann.client.serve(name=first.name, force=True).__enter__(),
    ]:
        with pytest.raises(InputError, match=command):
            attempt()
    with pytest.raises(InputError, match='did you mean "serve-a"'), ann.client.serve(name="srve-a"):
        pass
    assert ann.start("@a", "b", memory="8Gi").id == first.id
    assert ann.start("@a", name=first.name).summary.flags == []
    first.cancel()


def test_a_key_is_replaced_and_an_endpoint_taken_over_only_by_force(bed, platform, ann):
    amy, new = Member(bed, platform["amy"]), "a-new-key-of-some-length"
    first = ann.start("a", name="keyed")
    old = first.key()
    assert ann.start("a", name="keyed", key=new).key() == ann.start("a", name="keyed", force=True).key() == old
    rekeyed = ann.start("a", name="keyed", key=new, force=True)
    assert (rekeyed.id, rekeyed.key(), rekeyed.accepts(old)) == (first.id, new, False)
    assert amy.start("a", key=new).summary == rekeyed.summary
    with pytest.raises(InputError) as raised:
        amy.start("b", name="keyed")
    assert raised.value.reason is Reason.NOT_OWNER
    taken = amy.start("b", name="keyed", force=True)
    assert taken.owner == "amy" and taken.id != first.id
    taken.cancel()


def test_two_adapters_answer_on_one_gpu_streamed_and_not(ann, openai):
    for name, answer in ANSWERS.items():
        assert whole_answer(openai, name) == streamed_answer(openai, name) == (name, answer)
    assert [model.id for model in openai.models.list()] == list(RESULTS)
    assert ann.gpus() == {"used": 1, "borrowed": 0}


def test_no_request_fails_while_an_alias_is_promoted_and_rolled_back(ann, openai):
    with steady_requests(lambda: streamed_answer(openai, "prod")) as answers:
        for move, name in [(("promote", "denies"), "denies"), (("rollback",), "agrees")]:
            ran = ann.cli(*move, "--alias", "prod")
            assert ran.returncode == 0, ran.stderr
            until(lambda name=name: answers and answers[-1][0] == name, 120)
    print(len(answers), "requests")
    assert set(answers) == set(ANSWERS.items())


def test_the_verbs_know_the_endpoint(ann, endpoint, serve):
    status = document(ann.cli("status", NAME, "--json"))
    assert (status["kind"], status["state"], status["owner"], status["queue"]) == ("endpoint", "ready", "ann", "search")
    assert {model["name"]: model["result"] for model in status["models"]}["denies"] == "denies"
    with pytest.raises(InputError, match=f'did you mean "{NAME}"'):
        ann.client.run("bott")
    listed = ann.cli("list").stdout
    assert NAME in listed and "@prod" in listed
    logged = ann.cli("logs", NAME).stdout
    assert logged.startswith("[gateway] ") and "\n[engine] " in logged
    ran = ann.cli("chat", "denies", stdin="Say 1.\n")
    assert ran.stdout == ANSWERS["denies"] + "\n", ran.stderr

    before = ann.pod(GATEWAY)["metadata"]["uid"]
    assert serve("--detach").returncode == 0
    assert ann.pod(GATEWAY)["metadata"]["uid"] == before and len(ann.client.endpoints()) == 1
    with pytest.raises(InputError) as raised:
        names.require_free(ann.client._destination, NAME, KINDS["training"], force=True)
    assert raised.value.reason is Reason.NAME_IN_USE


def test_a_teammate_needs_the_key_and_cannot_end_the_endpoint_by_mistake(bed, platform, endpoint):
    amy = Member(bed, platform["amy"])
    seen = amy.client.endpoint(NAME)
    assert seen.status().state is State.READY
    for attempt, reason in [(seen.key, Reason.FORBIDDEN), (seen.cancel, Reason.NOT_OWNER)]:
        with pytest.raises(InputError) as raised:
            attempt()
        assert raised.value.reason is reason
    ran = amy.cli("chat", "agrees", stdin="Say 1.\n", TUNEYARD_API_KEY=endpoint.key())
    assert ran.stdout == ANSWERS["agrees"] + "\n", ran.stderr


def test_without_the_key_only_the_health_check_answers_and_the_key_is_nowhere(bed, ann, endpoint):
    address = bed.get("service", f"{NAME}-gateway", "-n", NAMESPACE)["spec"]["clusterIP"]
    with contextlib.closing(Relay(f"{bed.name}-n1", (address, 8000))) as relay:
        http = httpx2.Client(base_url=f"http://127.0.0.1:{relay.port}", trust_env=False)
        paths = ["/health", "/status", "/v1/models", "/metrics", "/tokenize"]
        assert [http.get(path).status_code for path in paths] == [200, 401, 401, 401, 401]
        assert http.post("/v1/chat/completions", json={}).status_code == 401
        with_key = {"Authorization": f"Bearer {endpoint.key()}"}
        assert http.get("/v1/models", headers=with_key).status_code == 200
        assert http.post("/v1/load_lora_adapter", json={}, headers=with_key).status_code == 404
    kinds = "deployments,replicasets,pods,jobs,workloads,services,configmaps,networkpolicies,events"
    seen = [
        bed.kubectl("get", kinds, "-n", NAMESPACE, "-o", "json"),
        *endpoint.logs(),
        endpoint.report().model_dump_json(),
    ]
    secrets = [each.get("data", {}) for each in bed.get("secrets", "-n", NAMESPACE)["items"]]
    keys = {b64decode(each[name]).decode() for each in secrets for name in each.keys() & {KEY_VARIABLE, ENGINE_KEY}}
    assert endpoint.key() in keys and len(keys) > 1
    seen += command_lines(bed)
    assert '"vllm"' in seen[0] and any("bin/vllm\0serve" in each for each in seen)
    assert not any(key in each for key in keys for each in seen)
    assert endpoint.key_file.stat().st_mode & 0o077 == 0


def test_only_its_gateway_reaches_the_engine(bed, ann, openai, request):
    def answers(role):
        """Asks from the node on which the pod is not, since a pod's own node may always reach it."""
        pod = ann.pod(role)
        other = {"node1": "n2", "node2": "n1"}[pod["spec"]["nodeName"]]
        url = f"http://{pod['status']['podIP']}:8000/health"
        wget = ["wget", "--no-proxy", "--quiet", "--tries=1", "--timeout=3", "--output-document=-", url]
        return (
            subprocess.run(["nsenter", f"--net=/run/netns/{bed.name}-{other}", *wget], capture_output=True).returncode
            == 0
        )

    assert answers(ENGINE)
    request.getfixturevalue("firewall")
    until(lambda: not answers(ENGINE), 120)
    assert answers(GATEWAY) and refusal(openai) is None


def test_a_restarted_gateway_keeps_the_engine_and_the_result_that_passed_its_check(bed, ann, endpoint, openai):
    ann.point("impostor")
    until(lambda: endpoint.status().models[-1].reason is Reason.VERIFICATION_FAILED, 120, every=1)
    engine = ann.pod(ENGINE)["metadata"]["uid"]
    bed.kubectl("delete", "pod", ann.pod(GATEWAY)["metadata"]["name"], "-n", NAMESPACE)
    codes_until_it_answers(openai)
    assert whole_answer(openai, "prod") == ("agrees", ANSWERS["agrees"])
    assert ann.pod(ENGINE)["metadata"]["uid"] == engine
    ann.point("agrees")


def test_a_change_of_results_keeps_the_engine_and_fails_no_request(ann, serve, openai):
    engine, gateway = (ann.pod(role)["metadata"] for role in (ENGINE, GATEWAY))
    # A kept connection ends with the old gateway, and a client that may retry would open another.
    reconnecting = openai.with_options(default_headers={"Connection": "close"})
    with steady_requests(lambda: streamed_answer(reconnecting, "denies"), callers=1) as answers:
        ran = serve("--detach", "--idle-minutes", "0.6", results=("twin", "denies", "@prod"))
        assert ran.returncode == 0, ran.stderr
        until(lambda: not ann.person.api.get("Pod", gateway["name"]), 120)
    print(len(answers), "requests")
    assert set(answers) == {("denies", ANSWERS["denies"])}
    assert whole_answer(openai, "twin") == ("twin", ANSWERS["agrees"])
    assert ann.pod(ENGINE)["metadata"]["uid"] == engine["uid"]


def test_it_goes_idle_a_job_takes_its_quota_and_a_later_request_wakes_it(ann, endpoint, openai):
    until(lambda: endpoint.status().state is State.IDLE and not ann.gpus()["used"], 200, every=1)

    launcher, job = ann.person.launcher, ann.person.task("training", workers=4)
    launcher.start(job)
    until(lambda: launcher.status(job.name).state is not JobState.QUEUED and ann.gpus()["used"], 120)
    until(lambda: refusal(openai) == Reason.WAITING_FOR_QUOTA, 120)
    assert ann.gpus() == {"used": 4, "borrowed": 0} and not ann.pod(ENGINE)
    until(lambda: endpoint.status().reason is Reason.WAITING_FOR_QUOTA, 120)

    launcher.delete(job.name, submission=job.submission)
    assert Reason.STARTING in codes_until_it_answers(openai)
    until(lambda: endpoint.status().state is State.READY, 120)
    assert streamed_answer(openai, "prod") == ("agrees", ANSWERS["agrees"])


def test_a_lost_engine_is_replaced(bed, ann, openai):
    codes_until_it_answers(openai)
    bed.kubectl("delete", "pod", ann.pod(ENGINE)["metadata"]["name"], "-n", NAMESPACE)
    assert Reason.ENGINE_FAILED in codes_until_it_answers(openai)


def test_a_spent_budget_takes_the_gpu_and_is_the_reason_that_callers_get(bed, ann, openai):
    ((key, notice),) = BudgetNotice("search", 100, True, datetime.now(UTC)).annotations().items()
    bed.kubectl("annotate", "localqueue", "search", "-n", NAMESPACE, f"{key}={notice}")
    try:
        until(lambda: refusal(openai) == Reason.BUDGET_SPENT and not ann.gpus()["used"], 120, every=1)
    finally:
        bed.kubectl("annotate", "localqueue", "search", "-n", NAMESPACE, f"{key}-")
    until(lambda: refusal(openai) == Reason.STARTING and ann.pod(ENGINE) and ann.gpus()["used"], 120, every=1)


def test_cancel_frees_the_gpu_and_leaves_nothing(bed, ann, endpoint):
    key_file = endpoint.key_file
    assert document(ann.cli("cancel", NAME, "--json"))["state"] == "cancelled"
    assert not (ann.client.endpoints() or ann.pod(ENGINE) or ann.store.list("endpoints") or key_file.exists())
    until(lambda: not ann.gpus()["used"], 120)


def test_an_engine_that_cannot_start_fails_serve_and_a_whole_model_answers_once_that_is_mended(bed, ann, trained):
    documents.upload(ann.store, "models/merged", trained.folder / "models/merged")
    ann.store.write("models/latest.txt", ann.store.url_of("models/merged").encode())
    ran = ann.cli("serve", "latest", "--engine-image", "localhost/NO:image:at:all", "--detach")
    print(ran.stderr)
    endpoint = ann.client.endpoint("serve-latest")
    assert ran.returncode == 1 and "NO:image" in ran.stderr and f"cancel {endpoint.name}" in ran.stderr
    until(lambda: endpoint.status().reason is Reason.IMAGE_PULL_FAILED and not ann.gpus()["used"], 120)
    with ann.client.serve("latest", name=endpoint.name, image=vllm_image(bed)) as connection:
        openai = OpenAI(base_url=connection.url, api_key=connection.key, max_retries=0)
        assert streamed_answer(openai, "latest") == ("merged", ANSWERS["agrees"])

    # The README's lines find this endpoint. One of their own would need vLLM's image.
    folder, environ = ann.person.folder, {"KUBECONFIG": str(ann.person.kubeconfig)}
    assert readme.serve_and_ask(folder, *bed.inside(), **environ)[0] == "merged"
    subprocess.run(bed.inside(*readme.activated(readme.CANCEL)), cwd=folder, env=os.environ | environ, check=True)
    assert not ann.client.endpoint(endpoint.name)
