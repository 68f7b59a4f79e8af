version: 1
name: lab
cluster: {kind: k3s, hosts: [ubuntu@main.invalid]}
pools:
  - {name: rtx3090, shape: {cpus: 16, memory: 64, gpus: 2, gpu: RTX 3090, gpu_memory: 24}}
teams:
  search: {gpus: 2, members: [ann@example.com]}
datasets: {}
