# A small server with no GPU, and two agents with two RTX 3090s each. The store is a folder on the server.
version: 1
name: lab
cluster:
  kind: k3s
  hosts:
    # Replace these. The first is the server: 4 CPUs and 8 GiB are enough, since it is in no pool and runs no jobs.
    - {name: main, address: ubuntu@main.example.com, private_address: 192.168.10.10}
    - {name: gpu1, address: ubuntu@gpu1.example.com, private_address: 192.168.10.11, pool: rtx3090}
    - {name: gpu2, address: ubuntu@gpu2.example.com, private_address: 192.168.10.12, pool: rtx3090}
pools:
  - name: rtx3090
    shape: {cpus: 8, memory: 48, gpus: 2, gpu: RTX 3090, gpu_memory: 24, price: 1.40}
