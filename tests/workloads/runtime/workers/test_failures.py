import errno
import json
import os
import pickle
import subprocess
import sys

import pytest

from tests.commands import own_network
from workloads.errors import InputError, JobError, Reason, TuneyardError
from workloads.runtime.workers import WorkerLostError, torchrun
from workloads.runtime.workers.failures import with_plain_errors

TWO_WORKERS_OF_WHICH_ONE_HANGS = """
import os, sys, time, torch.distributed as dist
from workloads.errors import JobError
from workloads.runtime import workers
from workloads.runtime.workers.failures import first_all_reduce

rank = 0 if (peer := os.fork()) else 1
dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=2)
first_all_reduce("cpu")
os.write(1, f"same: {workers.all_have('rows')} {workers.all_have(f'rows of {rank}')} ".encode())
if rank:
    time.sleep(600)
try:
    first_all_reduce("cpu", seconds=1)
except JobError as error:
    print(error, flush=True)
finally:
    os.kill(peer, 9)
    os._exit(0)
"""


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    command = [*own_network(), "env", "GLOO_SOCKET_IFNAME=lo", sys.executable, "-c", TWO_WORKERS_OF_WHICH_ONE_HANGS]
    meeting = tmp_path_factory.mktemp("workers") / "meeting"
    return subprocess.run([*command, meeting], capture_output=True, text=True, check=True)


def test_workers_notice_that_they_hold_different_rows(ran):
    assert ran.stdout.count("same: True False") == 2, ran.stderr


def test_an_all_reduce_that_hangs_times_out_and_suggests_turning_peer_to_peer_off(ran):
    assert "did not finish in 1 s" in ran.stdout, ran.stderr
    assert "NCCL_P2P_DISABLE=1" in ran.stdout


@pytest.mark.parametrize(
    ("raised", "kind", "reason"),
    [
        (InputError("changed", Reason.CANNOT_RESUME), InputError, Reason.CANNOT_RESUME),
        (RuntimeError("[gloo/transport/tcp] Connection reset"), WorkerLostError, Reason.WORKER_LOST),
        (MemoryError(), JobError, Reason.OUT_OF_MEMORY),
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), JobError, Reason.DISK_FULL),
        (KeyError("x"), JobError, Reason.JOB_ERROR),
    ],
)
def test_a_workers_error_keeps_its_reason_on_the_way_to_the_head(raised, kind, reason):
    def work():
        raise raised

    with pytest.raises(TuneyardError) as caught:
        with_plain_errors(work)
    under_ray = pickle.loads(pickle.dumps(caught.value))
    under_torchrun = torchrun.error_from_json(json.loads(json.dumps(torchrun.error_to_json(caught.value))))
    for error in (under_ray, under_torchrun):
        assert (type(error), error.reason, str(error)) == (kind, reason, str(caught.value))
