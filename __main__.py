"""What `pulumi up` runs."""

from infra.program.platform import run

run()
