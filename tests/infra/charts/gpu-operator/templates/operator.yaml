apiVersion: v1
kind: ConfigMap
metadata:
  name: values
data:
  values: {{ toJson .Values | quote }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpu-operator
  labels: {app.kubernetes.io/component: gpu-operator}
spec:
  replicas: {{ .Values.replicas | default 1 }}
  selector:
    matchLabels: {app: gpu-operator}
  template:
    metadata:
      labels: {app: gpu-operator}
    spec:
      terminationGracePeriodSeconds: 0
      containers:
        - {name: idle, image: "localhost/ray:bed", command: [sleep, infinity]}
