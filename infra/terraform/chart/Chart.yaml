apiVersion: v2
name: tuneyard-objects
description: The Kubernetes objects that its values list. Unlike kubernetes_manifest, it is planned without a cluster.
version: 1.0.0
