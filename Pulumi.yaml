name: tuneyard
description: A platform for fine-tuning language models, as platform.yaml describes it
runtime:
  name: python
  options:
    virtualenv: .venv
options:
  # The autoscaler changes node counts between runs, and an update that sent a stale count would remove busy nodes.
  refresh: always
config:
  platform:
    description: The platform file
    default: platform.yaml
