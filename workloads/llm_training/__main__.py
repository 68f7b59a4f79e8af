import sys

from workloads.llm_training.cli import main

sys.exit(main(sys.argv[1:]))
