"""What a pod runs before Tuneyard is importable. It travels as the __main__ of the job's zip.

`prepare` unpacks the zip and installs requirements, in an init container of every Ray pod. `run` is the Ray job's
entrypoint. Only the standard library may be used, in syntax old enough that an old image is told so.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import threading
import time
import urllib.request
import venv
import zipfile
from pathlib import Path

ROOT = Path("/tuneyard")
PYTHON = ROOT / "env/bin/python"
CONTAINER_LOG = Path("/proc/1/fd/1")
TASK = "task.json"
DEADLINE = "TUNEYARD_DEADLINE"
LAST_WORDS = "Not retried: "
WORKING_IMAGE = "mcr.microsoft.com/aks/ai-runtime/ray:py3.12-ray2.55.1-cuda13.0"


def prepare(bundle: str, root: Path) -> str:
    """Returns why the pod cannot run the job, or nothing."""
    with zipfile.ZipFile(bundle) as archive:
        archive.extractall(root)
    task = json.loads((root / TASK).read_text())
    for folder in ("home", "task"):
        (root / folder).mkdir(exist_ok=True)
    # Without this file Ray queries the cloud's metadata addresses, even with usage statistics off.
    (root / "home/ray_bootstrap_config.yaml").write_text("{}\n")
    if fault := _image_fault(task["ray_version"]):
        return fault
    python = _overlay(root)
    return _install(python, task["pip"], root) if task["pip"] else ""


def run(root: Path) -> int:
    command = json.loads((root / TASK).read_text())["command"]
    path = os.pathsep.join([str(root / "env/bin"), os.environ.get("PATH", "")])
    process = subprocess.Popen(
        command, cwd=root / "task", env={**os.environ, "PATH": path}, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    if DEADLINE in os.environ:
        timer = threading.Timer(float(os.environ[DEADLINE]) - time.time(), _stop, ["stopped at its limit of max_hours"])
        timer.daemon = True
        timer.start()
    echo = threading.Thread(target=_echo, args=[process], daemon=True)
    echo.start()
    status = process.wait()
    echo.join(5)  # a process that the command left behind may keep the pipe open
    if status > 0 and status != os.EX_TEMPFAIL:
        _stop(f"the command ended with status {status}")
    return status if status >= 0 else 128 - status


def _image_fault(ray_version: str) -> str:
    if sys.version_info < (3, 11):  # noqa: UP036
        return f"the image has Python {sys.version.split()[0]}, and 3.11 is the least. {WORKING_IMAGE} works"
    try:
        found = importlib.metadata.version("ray") if shutil.which("ray") else None
    except importlib.metadata.PackageNotFoundError:
        found = None
    if found is None:
        return f"ray: command not found, for user id {os.getuid()}"
    if found != ray_version:
        return f"the image has Ray {found}, and the job says {ray_version}. Set ray_version, or choose another image"
    return ""


def _overlay(root: Path) -> Path:
    """An environment over the image's: what is installed there comes first, and Ray's own daemons never see it."""
    venv.create(root / "env", symlinks=True, clear=True)
    packages = Path(sysconfig.get_path("purelib", "venv", vars={"base": str(root / "env")}))
    beneath = [f"import site; site.addsitedir({folder!r})" for folder in site.getsitepackages()]
    (packages / "tuneyard.pth").write_text("\n".join([str(root / "code"), *beneath, ""]))
    return root / "env/bin/python"


def _install(python: Path, arguments: list[str], root: Path) -> str:
    keep_ray = root / "constraints.txt"
    keep_ray.write_text(f"ray=={importlib.metadata.version('ray')}\n")
    patient = ["--timeout=120", "--retries=8", "--no-cache-dir", "--disable-pip-version-check", "--progress-bar=off"]
    command = [str(python), "-m", "pip", "install", f"--constraint={keep_ray}", *patient, *arguments]
    pip = subprocess.run(command, stderr=subprocess.PIPE, text=True, errors="replace")
    print(pip.stderr, flush=True)
    if pip.returncode == 0:
        return ""
    lines = pip.stderr.strip().splitlines() or [f"pip ended with status {pip.returncode}"]
    cause = next((line for line in reversed(lines) if line.startswith("ERROR")), lines[-1])
    unreachable = " The index did not answer." if "Retrying" in pip.stderr else ""
    return f"cannot install requirements ({cause}).{unreachable} Check requirements, package_index, proxy and wheels"


def _echo(process: subprocess.Popen[bytes]) -> None:
    """Also to the head container's own log, where `kubectl logs -c ray-head` looks."""
    for line in process.stdout or ():
        sys.stdout.buffer.write(line)
        sys.stdout.flush()
        with contextlib.suppress(OSError), CONTAINER_LOG.open("ab") as container_log:
            container_log.write(line)


def _stop(why: str) -> None:
    """KubeRay retries every Ray job that fails, whatever the cause, and never one that was stopped."""
    print(f"{LAST_WORDS}{why}", flush=True)
    job = json.loads(os.environ["RAY_JOB_CONFIG_JSON_ENV_VAR"])["metadata"]["job_submission_id"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(f"http://127.0.0.1:8265/api/jobs/{job}/stop", data=b"", timeout=60).close()
    time.sleep(60)  # Ray ends this process; to exit first would count as a failure


def main() -> int:
    if sys.argv[1] == "run":
        return run(ROOT)
    fault = prepare(sys.argv[0], ROOT)
    if fault:
        print(fault)
        Path("/dev/termination-log").write_text(fault)
    return 1 if fault else 0


if __name__ == "__main__":
    sys.exit(main())
