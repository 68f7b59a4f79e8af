import json
import os
import subprocess
import sysconfig
import time
from importlib.metadata import version

import pytest

from tests.bed.package_index import write_wheel
from tests.programs import python_wheels
from workloads.artifacts import events
from workloads.config.placement import Placement
from workloads.errors import Reason
from workloads.launchers.kubernetes import boot
from workloads.launchers.kubernetes.bundle import bundle
from workloads.launchers.kubernetes.pods import BUNDLE, boot_script


def last_error(capfd):
    return events.last("error", capfd.readouterr().out.splitlines())


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives a shell script's status, and the reasons for which the Ray job was stopped."""
    stops = []
    monkeypatch.setattr(boot, "_stop", stops.append)
    monkeypatch.setattr(boot, "CONTAINER_LOG", tmp_path / "container.log")
    (tmp_path / "task").mkdir()

    def script(text):
        (tmp_path / boot.TASK).write_text(json.dumps({"command": ["sh", "-c", text], "expected": {}}))
        return boot.run(tmp_path), stops

    return script


@pytest.mark.parametrize(("script", "status"), [("exit 0", 0), (f"exit {os.EX_TEMPFAIL}", 75), ("kill -9 $$", 137)])
def test_success_and_passing_faults_are_left_to_kuberay(run, script, status):
    assert run(script) == (status, [])


@pytest.mark.parametrize("status", [1, 2])
def test_a_fault_that_would_recur_stops_the_ray_job(run, status, capfd):
    assert run(f"exit {status}")[1] == [f"the command ended with status {status}"]
    assert last_error(capfd)["reason"] == Reason.COMMAND_FAILED


def test_the_commands_own_error_event_stays_the_last(run, capfd):
    events.emit("error", reason=Reason.DISK_FULL, message="full")
    run(f"echo '{capfd.readouterr().out.strip()}'; exit 1")
    assert last_error(capfd) == {"reason": Reason.DISK_FULL, "message": "full"}


def test_output_also_reaches_the_heads_own_log(run, tmp_path, capfd):
    run("echo out; echo err >&2")
    assert capfd.readouterr().out == (tmp_path / "container.log").read_text() == "out\nerr\n"


def test_a_deadline_that_earlier_attempts_used_up_stops_the_job(run, monkeypatch, capfd):
    monkeypatch.setenv(boot.DEADLINE, str(time.time() - 1))
    assert run("sleep 1")[1] == ["stopped at its limit of max_hours"]
    assert last_error(capfd)["reason"] == Reason.TIME_LIMIT


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    """Gives what keeps a pod from running a job with these pins, when its image is this environment."""
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)

    def with_pins(*pins, **keys):
        (zipped := tmp_path / "job.zip").write_bytes(bundle(["true"], {}, pins, Placement(install=False, **keys)))
        try:
            boot.prepare(str(zipped), tmp_path)
        except boot.PrepareError as error:
            assert events.last("error", [error.event]) == {"reason": Reason.IMAGE_UNSUITABLE, "message": str(error)}
            return str(error)
        return ""

    return with_pins


def test_an_essential_library_of_another_major_version_is_refused_by_name(prepare):
    fault = prepare("pydantic==1.10.0", "obstore>=0.12")
    assert fault.startswith(f"the image has pydantic {version('pydantic')} (not 1.10.0), and install is false")


def test_any_other_difference_is_named_at_the_start_of_the_log(prepare, tmp_path, capfd):
    assert prepare("pydantic==2.0.0", "absent>=1", f"numpy=={version('numpy')}") == ""
    assert boot.run(tmp_path) == 0
    assert capfd.readouterr().out.endswith(f"it has pydantic {version('pydantic')} (not 2.0.0), no absent\n")


def test_an_old_python_is_named_and_a_trainjob_needs_no_ray(prepare, monkeypatch):
    assert prepare(target="trainjob", ray_version="0.1") == ""
    monkeypatch.setattr(boot.sys, "version_info", (3, 10))
    monkeypatch.setattr(boot.sys, "version", "3.10.4 (main)")
    assert prepare().startswith("the image has Python 3.10.4, and Tuneyard needs 3.11 or newer")


def test_a_failed_install_leaves_its_event_and_its_sentence_for_kubernetes(tmp_path, monkeypatch, capfd):
    placement = Placement(target="trainjob", requirements=["absent==1"], wheels=str(tmp_path))
    (zipped := tmp_path / "job.zip").write_bytes(bundle(["true"], {}, [], placement))
    monkeypatch.setattr(boot, "ROOT", tmp_path / "root")
    monkeypatch.setattr(boot, "TERMINATION_LOG", tmp_path / "termination-log")
    monkeypatch.setattr(boot.sys, "argv", [str(zipped), "prepare"])

    assert boot.main() == 1
    lines, printed = boot.TERMINATION_LOG.read_text().splitlines(), capfd.readouterr().out.splitlines()
    assert events.last("error", lines) == {"reason": Reason.INSTALL_FAILED, "message": lines[-1]}
    assert "No matching distribution found for absent==1" in lines[-1]
    assert (events.last("installing", printed), events.last("installed", printed)) == ({}, None)


@pytest.mark.parametrize(
    ("has_uv", "settings", "installer"),
    [
        (True, {"PIP_NO_CACHE_DIR": "1"}, "uv"),
        (True, {"PIP_INDEX_URL": "http://127.0.0.1:1/private"}, "pip"),
        (False, {}, "pip"),
    ],
)
def test_uv_installs_just_what_pip_would_unless_pip_has_an_index_of_its_own(
    tmp_path, monkeypatch, has_uv, settings, installer
):
    for wheel in python_wheels(boot.UV).glob("*.whl") if has_uv else ():
        (tmp_path / wheel.name).symlink_to(wheel)
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    for name, value in (settings | {"PIP_CONFIG_FILE": os.devnull}).items():
        monkeypatch.setenv(name, value)
    wanted = ["a", "b", "c", "d", "webencodings"]  # the image has another version of the last
    for name in [*wanted, "only_for_workers"]:
        write_wheel(tmp_path, name, "filelock")  # which only the image has
    pins = [f"{name}==1" for name in [*wanted, "only-for-workers"]]
    placement = Placement(target="trainjob", wheels=str(tmp_path))
    (zipped := tmp_path / "job.zip").write_bytes(bundle(["true"], {}, pins, placement, ["only-for-workers"]))

    boot.prepare(str(zipped), tmp_path / "root", has_workers=False)
    installed = sorted(tmp_path.glob("root/env/lib/*/site-packages/*.dist-info"))
    assert [folder.name for folder in installed] == [f"{name}-1.dist-info" for name in wanted]
    assert {(folder / "INSTALLER").read_text().strip() for folder in installed} == {installer}


def test_what_a_failed_uv_leaves_is_gone_before_pip_installs(tmp_path, monkeypatch):
    def failing_uv(arguments, root, deadline):
        (root / "uv/cache").mkdir(parents=True)
        return subprocess.CompletedProcess([], 1)

    monkeypatch.setattr(boot, "_install_with_uv", failing_uv)
    write_wheel(tmp_path, "marker")
    placement = Placement(target="trainjob", requirements=["marker"], wheels=str(tmp_path))
    (zipped := tmp_path / "job.zip").write_bytes(bundle(["true"], {}, [], placement))

    boot.prepare(str(zipped), tmp_path / "root")
    assert list(tmp_path.glob("root/env/lib/*/site-packages/marker.py")) and not (tmp_path / "root/uv").exists()


def test_a_requirement_is_installed_in_the_overlay_between_two_events(tmp_path, capfd):
    write_wheel(tmp_path, "marker")
    placement = Placement(target="trainjob", requirements=["marker"], wheels=str(tmp_path))
    (zipped := tmp_path / "job.zip").write_bytes(bundle(["true"], {}, [], placement))

    boot.prepare(str(zipped), tmp_path / "root")
    printed = filter(events.is_event, capfd.readouterr().out.splitlines())
    assert [json.loads(line)["tuneyard_event"] for line in printed] == ["installing", "installed"]
    assert list(tmp_path.glob("root/env/lib/*/site-packages/marker.py"))


@pytest.mark.parametrize("shell", ["/bin/sh", "/bin/bash"])
@pytest.mark.parametrize(
    ("present", "chosen"),
    [
        (["system/python3"], "system/python3"),
        (["system/python"], "system/python"),
        (["system/python", "system/python3"], "system/python3"),
        (["my env/python", "system/python3"], "my env/python"),
        (["my env/python3", "system/python"], "my env/python3"),
        ([], None),
    ],
)
def test_pods_start_the_first_python_on_the_path_under_either_name(tmp_path, shell, present, chosen):
    for name in present:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f'#!/bin/sh\necho "{name}" "$@"\n')
        (tmp_path / name).chmod(0o755)
    environ = {"PATH": f"{tmp_path}/my env:{tmp_path}/system"}
    ran = subprocess.run([shell, "-c", boot_script("node")], env=environ, capture_output=True, text=True)
    assert (ran.returncode, ran.stdout) == ((0, f"{chosen} {BUNDLE} node\n") if chosen else (127, ""))
