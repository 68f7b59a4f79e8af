"""Runs a task as a KubeRay RayJob, admitted by Kueue where the cluster has it."""

from workloads.launchers.rayjob.launcher import RayJobLauncher

__all__ = ["RayJobLauncher"]
