"""`python -m workloads.runtime job.json`: the command of every job."""

import os
import sys

from workloads.runtime import kinds, weights

status = kinds.main(sys.argv[1])
if weights.is_downloading():
    sys.stdout.flush()
    os._exit(status)  # a usual exit waits for the hub library's own threads, and a failed job would keep its GPU
sys.exit(status)
