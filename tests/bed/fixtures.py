"""The bed: real Kubernetes with real pods and the real operators, on this machine and with no route out.

Each node reports 96 CPUs and 1,800 GiB, and node2 reports 8 GPUs with no device behind them. Set BED_NAME to run
beside another bed. Each test process has one cluster, which is emptied between files. With BED_KEEP=1 it outlives the
tests, and the next run empties it and uses it again. Each file of proofs gets a new cluster.
"""

import base64
import contextlib
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from tests import servers
from tests.bed import cleanup
from tests.bed.relay import Relay
from tests.commands import until

pytest_plugins = ["tests.steps"]

IMAGE = "localhost/ray:bed"
HOST = "10.77.0.1"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "tuneyard-bed")
SCRIPT = Path(__file__).with_name("bed.sh")
OPERATORS = frozenset({"kueue", "kuberay", "jobset", "trainer"})
# An idle Ray cluster takes a quarter of two cores, and three at once leave little for the work. So the files that train
# on Ray run one after another in one process, and the bed's other files in a second.
ON_RAY = ("test_default_image.py", "test_jobs_on_the_bed.py", "test_methods_on_the_bed.py")
# Each of the two starts with a file that needs every operator: its cluster then serves all later files.
FIRST_FILES = (*ON_RAY, "test_on_the_bed.py", "test_tune_on_the_bed.py")
LAST_FILE = "test_platform.py"  # it removes a node, so no other file can use its cluster
# The proofs of three processes, about equally long. Whichever ends first takes the short files, which are not listed.
# The second mostly waits at first, while the others have a core each.
PROOFS = {
    "on Ray": (
        "tests/bed/test_default_image.py",
        "tests/workloads/client/test_cost_on_the_bed.py",
        "tests/infra/test_upgrade.py",
        "tests/infra/test_teams_with_jobs_on_the_bed.py",
        "tests/workloads/runtime/kinds/test_tune_on_the_bed.py",
    ),
    "waiting": (
        "tests/workloads/controller/test_on_the_bed.py",
        "tests/workloads/launchers/kubernetes/endpoint/test_engine_on_the_bed.py",
        "tests/workloads/serving/test_endpoint_on_the_bed.py",
        "tests/infra/terraform/test_teams.py",
    ),
    "computing": (
        "tests/workloads/serving/test_real_deployments.py",
        "tests/workloads/runtime/kinds/test_overfitting.py",
        "tests/infra/k3s/test_teams.py",
    ),
}
_FILES_ON_THE_BED = pytest.StashKey[set]()
_RUNNING = pytest.StashKey["Bed"]()


def pytest_configure(config):
    config.addinivalue_line("markers", "operators(*names): the operators that a file's cluster needs; by default all")


def pytest_itemcollected(item):
    if "bed" in item.fixturenames:
        item.add_marker(pytest.mark.bed)
        # On a bare machine the first test also compiles the controllers.
        item.add_marker(pytest.mark.timeout(3600))


def pytest_collection_modifyitems(config, items):
    """Puts the files that use the bed first, so that each can take over the cluster of the one before."""
    if "proof" not in config.option.markexpr:  # these take many minutes, so they run only when asked for
        config.hook.pytest_deselected(items=[item for item in items if _is_proof(item)])
        items[:] = [item for item in items if not _is_proof(item)]
    on_the_bed = config.stash[_FILES_ON_THE_BED] = {item.path for item in items if "bed" in item.fixturenames}
    places = {name: place for place, name in enumerate([*FIRST_FILES, "any other", LAST_FILE])}
    proofs = {file: group for group, files in PROOFS.items() for file in files}

    def place_and_group(item):
        file, name = item.nodeid.partition("::")[0], item.path.name
        if _is_proof(item) and file in proofs:
            return (0, list(proofs).index(file)), proofs[file]
        if item.path in on_the_bed:
            return (1, places.get(name, places["any other"])), "ray" if name in ON_RAY else "bed"
        return (2, 0), file

    items.sort(key=lambda item: place_and_group(item)[0])
    for item in items:
        item.add_marker(pytest.mark.xdist_group(place_and_group(item)[1]))


def _is_proof(item):
    return item.get_closest_marker("proof") is not None


def pytest_runtest_setup(item):
    if item.path not in item.config.stash[_FILES_ON_THE_BED]:
        _shut_down(item.config)


def pytest_sessionfinish(session):
    _shut_down(session.config)


def _shut_down(config):
    if cluster := config.stash.get(_RUNNING, None):
        del config.stash[_RUNNING]
        if os.environ.get("BED_KEEP") != "1":
            cluster.down()


@pytest.fixture(scope="module")
def bed(request, tmp_path_factory):
    """A cluster that holds nothing of another file's tests, and runs at least the operators that this file names."""
    if os.geteuid() != 0 or not Path("/sys/fs/cgroup/cpuset/cpuset.cpus").exists():
        pytest.skip("the bed needs root and cgroup v1")
    name = os.environ.get("BED_NAME", "bed") + os.environ.get("PYTEST_XDIST_WORKER", "")
    cluster, marker = Bed(name, tmp_path_factory.mktemp("bed")), request.node.get_closest_marker("operators")
    operators = set(marker.args if marker else OPERATORS)
    cluster.install()
    may_reuse = _RUNNING in request.config.stash or os.environ.get("BED_KEEP") == "1"
    # Proofs leave firewalls, large images and whole platforms. A new cluster takes little longer than emptying one.
    may_reuse &= not any(map(_is_proof, request.session.items))
    request.config.stash[_RUNNING] = cluster
    try:
        if not (may_reuse and cluster.reuse(operators)):
            cluster.up(operators)
        yield cluster
    finally:
        cluster.disconnect()


class Bed:
    def __init__(self, name, scratch):
        self.name, self._scratch, self._relays = name, scratch, []
        self.state = CACHE / f"state-{name}"
        self.mounted = CACHE / f"mounted-{name}"
        """A folder that every pod sees, read-only, at the same path."""

    def kubectl(self, *arguments, stdin=None):
        """Runs kubectl as the cluster's administrator, and returns what it prints."""
        return self._script("run", "kubectl", *arguments, stdin=stdin)

    def apply(self, *manifests):
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests})
        self.kubectl("apply", "--server-side", "--force-conflicts", "-f", "-", stdin=listed)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "-o", "json"))

    def inside(self, *command):
        """Returns `command` wrapped to run in the bed's network, where the addresses that pods use work too."""
        return ["nsenter", f"--net=/run/netns/{self.name}", *map(str, command)]

    def cli(self, *arguments, cwd, env=None, python=sys.executable):
        """Runs Tuneyard's command line in the bed's network."""
        command = self.inside(python, "-m", "workloads.llm_training", *arguments)
        return subprocess.run(command, cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True)

    def share(self, folder):
        """Returns a copy of `folder` that pods can read."""
        copy = shutil.copytree(folder, self.mounted / Path(folder).name, dirs_exist_ok=True)
        subprocess.run(["chmod", "-R", "a+rX", copy], check=True)
        return copy

    @functools.cached_property
    def api(self):
        return self.relay(6443)

    @functools.cached_property
    def kubeconfig(self):
        """The administrator's, with the context `bed`. It works in the test process and in the bed's network."""
        user = {
            f"client-{kind}-data": self._pki(name) for kind, name in [("certificate", "tls.crt"), ("key", "tls.key")]
        }
        return self._kubeconfig("admin", user)

    def kubeconfig_of(self, namespace, service_account):
        token = self.kubectl("-n", namespace, "create", "token", service_account, "--duration=6h").strip()
        return self._kubeconfig(f"{namespace}-{service_account}", {"token": token})

    def kubeconfig_of_user(self, name, group="people"):
        """Returns the login of a person, who has no right but those that a binding gives `name` or `group`."""
        key, certificate = self._scratch / f"{name}.key", self._scratch / f"{name}.crt"
        signed = ["-CA", self.state / "pki/ca.crt", "-CAkey", self.state / "pki/ca.key", "-days", "1"]
        new = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", *signed]
        subject = ["-subj", f"/O={group}/CN={name}", "-addext", "basicConstraints=CA:FALSE"]
        subprocess.run([*new, *subject, "-keyout", key, "-out", certificate], check=True, capture_output=True)
        return self._kubeconfig(name, {"client-certificate": str(certificate), "client-key": str(key)})

    @contextlib.contextmanager
    def firewall(self):
        """Enforces NetworkPolicies for the block. The operators are in no pod, so no job's policy lets them in."""
        with FileLock(CACHE / "lock"):
            self._script("firewall_tools")
        environ = os.environ | {"BED": str(CACHE), "BED_NAME": self.name}
        with (self.state / "log/firewall.log").open("w") as log, contextlib.ExitStack() as stack:
            for node in "12":
                process = subprocess.Popen(["bash", SCRIPT, "firewall", node], env=environ, stdout=log, stderr=log)
                stack.enter_context(process)
                stack.callback(process.terminate)
            yield

    @functools.cached_property
    def azurite(self):
        """The connection string of an Azurite that pods, and commands in the bed's network, reach."""
        self.start("azurite", servers.azurite_command(10000, HOST), ready="listens", env=servers.azurite_environ())
        return servers.connection_string(f"http://{HOST}:10000")

    @functools.cached_property
    def azurite_outside(self):
        """The same server's connection string for the test process."""
        return self.azurite.replace(f"{HOST}:10000", f"127.0.0.1:{self.relay(10000).port}")

    def container(self, name):
        """Makes a blob container, and returns its store URL."""
        from azure.storage.blob import BlobServiceClient

        client = BlobServiceClient.from_connection_string(self.azurite_outside).get_container_client(name)
        if not client.exists():
            client.create_container()
        return f"azure://{name}@{servers.AZURITE_ACCOUNT}.blob.core.windows.net/"

    def start(self, name, command, ready, env=None):
        """Starts a server in the bed's network, and waits until its log holds `ready`."""
        self._script("start", name, *command, env=env)
        log = self.state / f"log/{name}.log"
        until(lambda: log.exists() and ready in log.read_text(), every=0.1)

    def stop(self, name):
        """Ends the server that `start` called `name`, if it runs."""
        self._script("stop", name)

    def load_image(self, archive):
        """Gives both nodes an image that tests.bed.images built."""
        for node in ("node1", "node2"):
            enter = ["nsenter", "--mount", "--target", (self.state / "pid" / node).read_text().strip()]
            load = [CACHE / "deb/usr/bin/ctr", "-n", "k8s.io", "images", "import", "-"]
            subprocess.run([*enter, *load], input=archive, check=True, capture_output=True)

    @contextlib.contextmanager
    def paused(self, server):
        """Freezes "apiserver" or "azurite" for the block. It then accepts connections, and never answers."""
        process = int((self.state / "pid" / server).read_text())
        os.kill(process, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(process, signal.SIGCONT)

    def relay(self, port):
        self._relays.append(Relay(self.name, (HOST, port)))
        return self._relays[-1]

    def install(self):
        CACHE.mkdir(parents=True, exist_ok=True)
        with FileLock(CACHE / "lock"):
            if (CACHE / "config/jobset").exists() and all(map(shutil.which, ["ip", "wget", "openssl"])):
                return
            try:
                self._script("tools")
            except AssertionError as error:
                pytest.skip(f"the bed's programs cannot be installed: {error}")

    def up(self, operators):
        shutil.rmtree(self.mounted, ignore_errors=True)
        self.mounted.mkdir(mode=0o755)
        self._script("up", env={"VENV": sys.prefix, "MOUNTS": str(self.mounted), "OPERATORS": " ".join(operators)})
        cleanup.remember(self)

    def reuse(self, operators):
        """Empties the cluster that is running. Returns False if there is none that can serve as a new one."""
        needed = ["start.json", *(f"pid/{operator}" for operator in operators)]
        if not all((self.state / path).exists() for path in needed):
            return False
        self.stop("azurite")
        try:
            cleanup.restore(self)
        except AssertionError as error:
            print(f"The cluster is started anew: {error}")
            return False
        return True

    def down(self):
        self._script("down")
        shutil.rmtree(self.mounted, ignore_errors=True)

    def disconnect(self):
        for relay in self._relays:
            relay.close()

    def _script(self, *arguments, stdin=None, env=None):
        environ = os.environ | {"BED": str(CACHE), "BED_NAME": self.name} | (env or {})
        ran = subprocess.run(["bash", SCRIPT, *arguments], input=stdin, env=environ, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stderr[-2000:]
        return ran.stdout

    def _pki(self, name):
        return base64.b64encode((self.state / "pki" / name).read_bytes()).decode()

    def _kubeconfig(self, name, user):
        cluster = {"server": f"https://127.0.0.1:{self.api.port}", "certificate-authority-data": self._pki("ca.crt")}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "bed", "cluster": cluster}],
            "users": [{"name": name, "user": user}],
            "contexts": [{"name": "bed", "context": {"cluster": "bed", "user": name}}],
            "current-context": "bed",
        }
        path = self._scratch / f"{name}.kubeconfig"
        path.write_text(json.dumps(config))
        path.chmod(0o600)
        return path
