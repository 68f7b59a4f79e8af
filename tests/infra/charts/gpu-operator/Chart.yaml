apiVersion: v2
name: gpu-operator
description: Stands in for an operator's chart on the bed. It runs one idle pod, and shows the values that it was given.
version: 0.1.0
