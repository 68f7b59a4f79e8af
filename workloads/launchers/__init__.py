"""Start, watch and cancel a Task, on this machine or on a cluster."""
