"""Jobs on an image shaped like the default one: Ray, `python3` only, a read-only site-packages, and no torch."""

import dataclasses
import json
import os
import shutil

import pytest

from tests import readme
from tests.bed import images, package_index
from tests.bed import platform as platforms
from tests.commands import document, until
from tests.programs import python_packages, python_wheels
from workloads.config.placement import Placement
from workloads.launchers.kubernetes import boot
from workloads.launchers.task import State, Task

PINS = readme.ROOT / "workloads/client/requirements.txt"
DESCRIBE_THE_POD = """
import importlib.util, json, os, shutil, marker, ray, workloads
images_own_path = os.environ["PATH"].replace("/tuneyard/env/bin:", "")
print("pod:", json.dumps({
    "python": shutil.which("python", path=images_own_path),
    "torch": importlib.util.find_spec("torch"),
    "writable": os.access(ray.__path__[0], os.W_OK),
    "marker": marker.__file__.startswith("/tuneyard/env/"),
}))
"""


@pytest.fixture(scope="module")
def image(bed):
    """Its packages are what the real image's Dockerfile installs."""
    packages = python_packages(f"ray[default,data,serve]=={Placement().ray_version}", "pip")
    shared = shutil.copytree(packages, bed.mounted / "site-packages", copy_function=os.link)
    bed.load_image(images.image_like_the_default((bed.state / "pki/ca.crt").read_bytes(), shared))
    return "localhost/python3:bed"


@pytest.fixture(scope="module")
def platform(bed):
    return platforms.build(bed, bed.container("default-image"), {"AZURE_STORAGE_CONNECTION_STRING": bed.azurite})


@pytest.fixture
def index_of(bed, tmp_path):
    """Serves wheels as a package index that pods reach, and gives its URL."""
    yield lambda *wheels: package_index.serve(bed, wheels, tmp_path / "index")
    bed.stop("index")


def test_both_kinds_of_job_start_and_install_over_the_image(platform, image, index_of, tmp_path):
    index = index_of(package_index.write_wheel(tmp_path, "marker"))
    keys = {"image": image, "package_index": index, "queue": "team-a", "store": platform.record.store}
    launcher = platform.launcher()
    for target, workers in [("rayjob", 0), ("trainjob", 1)]:
        placement = Placement(name=target, target=target, workers=workers, retries=0, **keys)
        task = Task(target, ("python", "-c", DESCRIBE_THE_POD), {}, placement, requirements=("marker==1",))
        launcher.start(dataclasses.replace(task, on_every_node=placement.launcher.torchrun))

    for name in ("trainjob", "rayjob"):
        status = until(lambda name=name: (status := launcher.status(name)).state.final and status, every=2)
        assert status.state is State.SUCCEEDED, status.verdict
        log = launcher.logs(name, follow=False)
        (described,) = (json.loads(line.removeprefix("pod:")) for line in log if line.startswith("pod:"))
        assert described == {"python": None, "torch": None, "writable": False, "marker": True}


@pytest.mark.proof
def test_two_workers_install_the_real_pins_and_train_an_adapter_that_vllm_serves(
    bed, platform, image, index_of, shared, small_model, vllm, tmp_path
):
    pins = [line for line in PINS.read_text().splitlines() if line and not line.startswith("#")]
    index = index_of(*python_wheels(*pins).glob("*.whl"), *python_wheels(boot.UV).glob("*.whl"))
    laptop = {"cwd": tmp_path, "env": {"KUBECONFIG": str(platform.kubeconfig)}}
    assert bed.cli("connect", **laptop).returncode == 0

    pods = ["--image", image, "--install", "--package-index", index, "--queue", "team-a", "--workers", "2"]
    pods += ["--device", "cpu", "--cpu", "1"]
    recipe = ["--model", bed.share(small_model), "--data", shared / "data/viggo", "--learning-rate", "1e-3"]
    recipe += [
        "--max-samples",
        "16",
        "--max-eval-samples",
        "4",
        "--epochs",
        "1",
        "--batch-size",
        "2",
        "--examples",
        "0",
    ]
    result = document(bed.cli("submit", "--name", "viggo", "--json", *pods, *recipe, **laptop))
    assert result["eval_loss"]["after"] < result["eval_loss"]["before"]

    document(bed.cli("download", "viggo", "--output", "adapter", "--json", **laptop))
    libraries = json.loads((tmp_path / "adapter/manifest.json").read_text())["libraries"]
    for name in ("torch", "transformers", "peft"):
        assert f"{name}=={libraries[name]}" in pins

    row = json.loads((shared / "data/viggo/test.jsonl").read_text().splitlines()[0])
    prompt = [{"role": "system", "content": row["instruction"]}, {"role": "user", "content": row["input"]}]
    (comparison,) = vllm.compare(small_model, tmp_path / "adapter", [prompt])
    print(result["eval_loss"], comparison)
    assert comparison.gap_to_peft < 1e-3
    assert comparison.gap_to_base > 0.1
