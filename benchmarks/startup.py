"""How long a two-worker job holds its GPUs without training, beside release 0.1 and a bare Ray Train job.

python -m benchmarks.startup [--jobs baseline first second own-image floor]

It runs on the tests' cluster, and needs what that needs, the repository's history, and 30 GB of disk.
"""

import argparse
import json
import os
import shutil
import sys
import sysconfig
import tempfile
import time
from datetime import datetime
from pathlib import Path

from tests import first_release
from tests.bed import images, package_index
from tests.bed import platform as platforms
from tests.bed.fixtures import Bed
from tests.commands import document
from tests.models import SMALL_MODEL, save_tiny_model
from tests.programs import python_packages, python_wheels
from tests.workloads.data.rows import numbered, save
from workloads.artifacts import hub
from workloads.config.placement import Placement
from workloads.launchers.kubernetes import boot
from workloads.launchers.kubernetes.api import Api
from workloads.launchers.task import State, Task
from workloads.storage.store import open_store

ROOT = Path(__file__).parents[1]
JOBS = ("baseline", "first", "second", "own-image", "floor")
MOST_RATIOS = {"first": 2 / 3, "second": 1 / 3}
ROWS = 16
DO_NOTHING = """
from ray.train import ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
DataParallelTrainer(lambda: None, scaling_config=ScalingConfig(num_workers=2)).fit()
"""


class Bench:
    """A platform with an image like the default one, and an index that has the pinned requirements."""

    def __init__(self, bed: Bed, folder: Path) -> None:
        self._bed, self._folder = bed, folder
        packages = python_packages(f"ray[default,data,serve]=={Placement().ray_version}", "pip")
        shared = shutil.copytree(packages, bed.mounted / "site-packages", copy_function=os.link)
        certificate = (bed.state / "pki/ca.crt").read_bytes()
        bed.load_image(images.image_like_the_default(certificate, shared, has_python=True))
        # This environment has the pinned requirements too, compiled.
        complete = Path(sysconfig.get_path("purelib"))
        bed.load_image(images.image_like_the_default(certificate, complete, has_python=True, name="complete"))
        # Release 0.1's pins are among these.
        lines = (ROOT / "workloads/client/requirements.txt").read_text().splitlines()
        folders = [python_wheels(*(line for line in lines if not line.startswith("#"))), python_wheels(boot.UV)]
        index = package_index.serve(bed, [wheel for each in folders for wheel in each.glob("*.whl")], folder / "index")
        self._keys = {"image": "localhost/python3:bed", "package_index": index, "queue": "team-a", "workers": 2}
        self._keys |= {"device": "cpu", "cpu": 2}
        variables = {"AZURE_STORAGE_CONNECTION_STRING": bed.azurite}
        self._platform = platforms.build(bed, bed.container("startup"), variables)
        self._api = Api("ray", kubeconfig=self._platform.kubeconfig)
        (model := folder / "model").mkdir()
        save_tiny_model(model, hub.fetch(SMALL_MODEL, None, weights=False).folder)
        self._model = bed.share(model)
        save(folder / "rows.jsonl", numbered(40))

    def fine_tune(self, name: str, tree: Path) -> float:
        """Returns the seconds that a job of the source `tree` held its GPUs, less those of its training."""
        environ = {"KUBECONFIG": str(self._platform.kubeconfig), "PYTHONPATH": str(tree)}
        keys = self._keys | {"model": self._model, "data": "rows.jsonl", "max_samples": ROWS, "epochs": 1}
        keys |= {"name": name, "learning_rate": 0.01, "batch_size": 8, "examples": 0}
        if name == "own-image":
            keys["image"] = "localhost/complete:bed"
        install = "--no-install" if name == "own-image" else "--install"
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in keys.items()]
        for command in (["connect"], ["submit", "--detach", install, *flags]):
            ran = self._bed.cli(*command, cwd=self._folder, env=environ)
            if ran.returncode:
                sys.exit(ran.stdout + ran.stderr)
        held = self._seconds_held(name)
        status = document(self._bed.cli("wait", name, "--json", cwd=self._folder, env=environ))
        print(f"{name}: {json.dumps(status.get('phases'))}", file=sys.stderr)
        store = open_store(self._platform.record.store, {"AZURE_STORAGE_CONNECTION_STRING": self._bed.azurite_outside})
        return held - ROWS / json.loads(store.read(f"lora/{name}/manifest.json"))["results"]["rows_per_second"]

    def do_nothing(self, name: str) -> float:
        """Returns the seconds that a Ray Train job with no requirements and no work held its GPUs."""
        launcher = self._platform.launcher()
        placement = Placement(name=name, target="rayjob", store=self._platform.record.store, **self._keys)
        launcher.start(Task(name, ("python", "-c", DO_NOTHING), {}, placement))
        held = self._seconds_held(name)
        if (status := launcher.status(name)).state is not State.SUCCEEDED:
            sys.exit(status.verdict)
        return held

    def _seconds_held(self, name: str) -> float:
        """From Kueue's admission until it has taken the quota back, and the workers' pods are gone."""
        while True:
            workloads = [each for each in self._api.visible("Workload") if f"-{name}-" in each["metadata"]["name"]]
            conditions = [each for found in workloads for each in found.get("status", {}).get("conditions", [])]
            since = {each["type"]: each["lastTransitionTime"] for each in conditions if each["status"] == "True"}
            if "Finished" in since and not self._api.visible("Pod", labelSelector="ray.io/node-type=worker"):
                return time.time() - datetime.fromisoformat(since["Admitted"]).timestamp()
            time.sleep(0.5)


def main() -> int:
    """Runs the benchmark. Returns 1 if a job takes too much of the baseline's time."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    names, seconds = parser.parse_args().jobs, {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        bed = Bed("startup", folder)
        bed.install()
        try:
            bed.up({"kueue", "kuberay"})
            bench = Bench(bed, folder)
            for name in names:
                tree = first_release.unpack(folder) if name == "baseline" else ROOT
                seconds[name] = bench.do_nothing(name) if name == "floor" else bench.fine_tune(name, tree)
                ratio = f"{seconds[name] / seconds['baseline']:.2f}" if "baseline" in seconds else ""
                print(f"{name:10}{seconds[name]:6.0f} s  {ratio}", flush=True)
        finally:
            bed.disconnect()
            bed.down()
    baseline = seconds.get("baseline", float("inf"))
    return int(any(seconds.get(name, 0) > most * baseline for name, most in MOST_RATIOS.items()))


if __name__ == "__main__":
    sys.exit(main())
