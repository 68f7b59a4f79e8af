# An OpenShift cluster with no route to the internet. Its administrator has installed the GPU operator and KubeRay;
# Kueue's chart and image, and the jobs' image, come from a mirror.
version: 1
name: offline
cluster:
  kind: existing
  context: default/api-example-com:6443/admin
  openshift: true
namespace: fine-tuning
pools:
  - name: a100
    shape: {cpus: 64, memory: 512, gpus: 4, gpu: A100, gpu_memory: 80}
    max: 2
    labels: {nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB}
    taints: ["nvidia.com/gpu:NoSchedule"]
store: s3://models/
store_env: [AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_ENDPOINT_URL]
users:
  - {name: data-scientists, group: true}
charts: oci://registry.example.com/charts
addons:
  gpu_operator: installed
  kuberay: {state: installed, namespace: redhat-ods-applications}
  kueue: {values: values/kueue-mirror.yaml}
defaults:
  image: registry.example.com/tuneyard/runtime:0.2.0    # built from the Containerfile
  install: false
