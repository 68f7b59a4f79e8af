import platform
import subprocess
import sys

import pytest

FAULTS_OF_EACH_STEP = """
import resource
from workloads.trainer import heap

def step():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    activations = [b"x" * (1 << 20) for _ in range(200)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

heap.keep_freed_memory()
print(step(), step())
heap.trim()
print(step())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_a_step_reuses_the_memory_of_the_last_until_that_is_given_back():
    printed = subprocess.check_output([sys.executable, "-c", FAULTS_OF_EACH_STEP])
    first, second, after_trim = map(int, printed.split())
    assert second < first / 10 < after_trim
