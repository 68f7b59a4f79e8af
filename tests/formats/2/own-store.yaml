version: 1
name: own
cluster: {kind: existing, context: own}
pools:
  - {name: a100, shape: {cpus: 96, memory: 900, gpus: 8, gpu: A100, gpu_memory: 80}}
store: s3://llm-shared/
usage_store: s3://llm-usage/
store_env: [AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY]
teams:
  search: {gpus: 4, members: [ann@example.com], store: s3://llm-search/}
