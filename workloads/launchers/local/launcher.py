"""Runs a task on this machine, as a process with a folder of its own."""

import contextlib
import dataclasses
import fcntl
import functools
import json
import os
import pwd
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any

import workloads
from queues import GpuModel
from queues.ledger import QueueUse
from workloads.config.placement import Placement
from workloads.errors import InputError, Reason, require_extra
from workloads.launchers.local import supervisor
from workloads.launchers.output import OutputFilter, first_error
from workloads.launchers.task import State, Task, TaskStatus, name_in_use

# In each task's folder.
LOCK, PID, OUTPUT, SUBMISSION = "lock", "pid", "output.txt", "submission.json"
# In the launcher's folder. It is held briefly, so that nobody sees or changes a task that is half started.
GUARD = ".guard"
POLL_SECONDS = 0.1
_TAIL_BYTES = 1 << 16

# An attached task stops when its pipe closes, so the pipes must outlive the launchers that made them.
_attached: list[subprocess.Popen[bytes]] = []


@dataclasses.dataclass(frozen=True)
class _Submission:
    pid: int = 0
    id: str = ""
    owner: str = ""
    gpus: int = 0
    output_offset: int = 0
    """Where this submission's lines begin in the output file, which also holds those of previous ones."""
    ended_by: str = ""


class LocalLauncher:
    """The `Launcher` for this machine. A task is alive while its lock is held, since a process id could be reused.

    Args:
        folder: Where each task gets a folder of its own.
        attached: Whether tasks stop when this process ends.
        environ: The environment variables that tasks inherit. By default this process's.
    """

    where = "this machine"

    def __init__(self, folder: Path, *, attached: bool = False, environ: Mapping[str, str] | None = None) -> None:
        self._folder = folder.absolute()
        self._attached = attached
        self._environ = os.environ if environ is None else environ

    def user(self) -> str:
        """Returns the login name, or the user id if it has no name, as in some containers."""
        try:
            return self._environ.get("LOGNAME") or self._environ.get("USER") or pwd.getpwuid(os.getuid()).pw_name
        except KeyError:
            return str(os.getuid())

    def gpu(self, placement: Placement) -> GpuModel | None:
        """Returns the first GPU that a task would use, or None."""
        return next(iter(self._gpus(placement)), None)

    def most_workers(self, placement: Placement) -> int | None:
        """Returns None, since this machine has no quota."""
        return None

    def price(self, placement: Placement) -> float | None:
        """Returns None, since this machine has no price."""
        return None

    def queues(self) -> list[QueueUse]:
        """Returns no queues."""
        return []

    def store_access(self) -> Mapping[str, str]:
        """Returns no variables, since tasks use the user's own credentials."""
        return {}

    def manifests(self, task: Task) -> list[dict[str, Any]]:
        """Returns no objects, since a task is a process."""
        return []

    def probe(self) -> str:
        """Returns "", since this machine is always in reach."""
        return ""

    def check(self, task: Task) -> list[str]:
        """Raises InputError if this machine lacks the task's libraries or GPUs. Returns no warnings."""
        placement = task.placement
        if any(requirement.startswith("torch==") for requirement in task.requirements):
            require_extra(
                "train", "torch", "peft", otherwise="To use a platform instead, run `connect` in this folder."
            )
        if placement.workers > 1:
            require_extra("train", "ray")
        gpus = len(self._gpus(placement))
        if placement.device == "cuda" and not gpus:
            raise InputError("device is cuda, and nvidia-smi shows no GPU here. Leave device out to use the CPU.")
        if 0 < gpus < placement.workers:
            raise InputError(
                f"{placement.workers} workers need a GPU each, and there are {gpus}. Pass --workers {gpus}."
            )
        return []

    def start(self, task: Task) -> None:
        """Starts a task's process. Raises InputError with NAME_IN_USE if a task of that name is running."""
        folder, gpus = self._folder / task.name, max(1, task.placement.workers) if self.gpu(task.placement) else 0
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / ".gitignore").write_text("*\n")
        with self._changing():
            folder.mkdir(exist_ok=True)
            with (folder / LOCK).open("w") as lock:
                if not _take(lock, fcntl.LOCK_EX):
                    raise name_in_use(task.name, self._status(task.name))
                for name, content in task.files.items():
                    (folder / name).write_bytes(content)
                (folder / supervisor.ENDING).unlink(missing_ok=True)
                with (folder / OUTPUT).open("ab") as output:
                    offset = output.tell()
                    process = self._spawn(task, output, lock)
            _attached.append(process)
            (folder / PID).write_text(str(process.pid))
            _write_submission(folder, _Submission(process.pid, task.submission, task.owner, gpus, offset))

    def status(self, name: str) -> TaskStatus | None:
        """Returns the status of the task with this name, or None if there is none."""
        with self._reading():
            return self._status(name)

    def tasks(self) -> list[TaskStatus]:
        """Returns the status of every task, oldest first."""
        with self._reading():
            found = [status for pid in self._folder.glob(f"*/{PID}") if (status := self._status(pid.parent.name))]
        return sorted(found, key=lambda status: status.created)

    def logs(self, name: str, *, follow: bool) -> Iterator[str]:
        """Yields the output of every submission of this name. With `follow`, goes on until the task ends."""
        return OutputFilter().apply(self._lines(name, follow))

    def release(self, name: str, submission: str) -> None:
        """Does nothing, since an ended process holds nothing."""

    def cancel(self, name: str, *, submission: str, by: str) -> None:
        """Stops this submission if it is running, records `by` as who ended it, and waits until it has stopped."""
        if not self._is_running(name, submission):
            return
        with self._changing():
            found = _read_submission(self._folder / name)
            if found and found.id == submission and self._is_alive(name):
                with contextlib.suppress(ProcessLookupError):  # it has just ended by itself
                    os.killpg(found.pid, signal.SIGTERM)
                _write_submission(self._folder / name, dataclasses.replace(found, ended_by=found.ended_by or by))
        while self._is_running(name, submission):
            time.sleep(POLL_SECONDS)

    def delete(self, name: str, *, submission: str) -> None:
        """Stops this submission, and removes its folder."""
        if self.status(name) is None:
            return
        self.cancel(name, submission=submission, by=self.user())
        with self._changing():
            if (status := self._status(name)) and status.submission == submission and status.state.final:
                shutil.rmtree(self._folder / name, ignore_errors=True)

    def _gpus(self, placement: Placement) -> list[GpuModel]:
        if placement.device not in ("auto", "cuda"):
            return []
        return _visible_gpus(self._environ.get("PATH", os.defpath), self._environ.get("CUDA_VISIBLE_DEVICES"))

    def _spawn(self, task: Task, output: IO[bytes], lock: IO[str]) -> subprocess.Popen[bytes]:
        command = [sys.executable if task.command[0] == "python" else task.command[0], *task.command[1:]]
        return subprocess.Popen(
            [sys.executable, "-m", supervisor.__name__, "attached" if self._attached else "detached", *command],
            cwd=self._folder / task.name,
            env=_environment(task, self._environ),
            stdin=subprocess.PIPE if self._attached else subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )

    def _status(self, name: str) -> TaskStatus | None:
        folder = self._folder / name
        if (submission := _read_submission(folder)) is None:
            return None
        alive = self._is_alive(name)
        state, reason, verdict = (State.RUNNING, Reason.RUNNING, "starting") if alive else _outcome(folder, submission)
        return TaskStatus(
            name,
            state,
            verdict,
            datetime.fromtimestamp((folder / PID).stat().st_mtime, UTC),
            reason=reason,
            submission=submission.id,
            owner=submission.owner,
            gpus=submission.gpus,
            ended_by=submission.ended_by if state is State.CANCELLED else "",
        )

    def _lines(self, name: str, follow: bool) -> Iterator[str]:
        if not (self._folder / name / OUTPUT).exists():
            return
        with (self._folder / name / OUTPUT).open(errors="replace") as output:
            line = ""
            while True:
                with self._reading():
                    more_to_come = follow and self._is_alive(name)
                for part in output:
                    line += part
                    if line.endswith("\n"):
                        yield line[:-1]
                        line = ""
                if not more_to_come:
                    yield from filter(None, [line])
                    return
                time.sleep(POLL_SECONDS)

    def _is_running(self, name: str, submission: str) -> bool:
        status = self.status(name)
        return status is not None and status.submission == submission and not status.state.final

    def _is_alive(self, name: str) -> bool:
        try:
            with (self._folder / name / LOCK).open() as lock:
                return not _take(lock, fcntl.LOCK_SH)
        except FileNotFoundError:
            return False

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with (self._folder / GUARD).open("a") as guard:
            fcntl.flock(guard, fcntl.LOCK_EX)
            yield

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(FileNotFoundError):  # nothing has been changed here yet
                fcntl.flock(stack.enter_context((self._folder / GUARD).open()), fcntl.LOCK_SH)
            yield


def _take(lock: IO[str], kind: int) -> bool:
    try:
        fcntl.flock(lock, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _read_submission(folder: Path) -> _Submission | None:
    """Returns None if the folder holds no task. A task that the first release started has only its process id."""
    try:
        pid = int((folder / PID).read_text())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        stored = json.loads((folder / SUBMISSION).read_text())
        if stored["pid"] == pid:
            return _Submission(**{field.name: stored[field.name] for field in dataclasses.fields(_Submission)})
    return _Submission(pid)


def _write_submission(folder: Path, submission: _Submission) -> None:
    (folder / SUBMISSION).write_text(json.dumps(dataclasses.asdict(submission)))


def _outcome(folder: Path, submission: _Submission) -> tuple[State, Reason, str]:
    ending = (folder / supervisor.ENDING).read_text() if (folder / supervisor.ENDING).exists() else ""
    if ending == "0":
        return State.SUCCEEDED, Reason.SUCCEEDED, "ended"
    if ending == supervisor.STOPPED or submission.ended_by:
        return State.CANCELLED, Reason.CANCELLED, "stopped"
    if ending == str(-signal.SIGKILL):
        return State.FAILED, Reason.OUT_OF_MEMORY, "killed, as happens when the machine runs out of memory"
    if not ending:
        return State.FAILED, Reason.INTERRUPTED, "interrupted, as by a restart of this machine"
    with contextlib.suppress(FileNotFoundError), (folder / OUTPUT).open("rb") as output:
        output.seek(max(submission.output_offset, output.seek(0, os.SEEK_END) - _TAIL_BYTES))
        if error := first_error(output.read().decode(errors="replace").splitlines()):
            return State.FAILED, error.reason, error.message
    return State.FAILED, Reason.COMMAND_FAILED, f"ended with status {ending}; `logs` shows its output"


def _environment(task: Task, inherited: Mapping[str, str]) -> dict[str, str]:
    code = str(Path(workloads.__file__).parents[1])
    return {
        **inherited,
        "PYTHONPATH": os.pathsep.join(filter(None, [code, inherited.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        **task.placement.env,
        **task.secrets,
    }


@functools.cache
def _visible_gpus(path: str, visible: str | None) -> list[GpuModel]:
    """Returns the GPUs that a task with this PATH and CUDA_VISIBLE_DEVICES sees. Asking torch would take seconds."""
    if not (nvidia_smi := shutil.which("nvidia-smi", path=path)):
        return []
    query = [nvidia_smi, "--query-gpu=index,uuid,memory.total,compute_cap,name", "--format=csv,noheader,nounits"]
    try:
        table = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [
        # A GPU that shares the machine's memory reports no size.
        GpuModel(name, int(mib) / 1024 if mib.isdigit() else float("inf"), bf16=float(capability) >= 8)
        for index, uuid, mib, capability, name in (line.split(", ", 4) for line in table.splitlines())
        if visible is None or {index, uuid} & set(visible.split(","))
    ]
