"""Every decision about a platform, as plain data. Pulumi and Terraform only render it."""

from infra.plan.parts import Chart, Manifest, Plan, Site, Upload
from infra.plan.reading import load_plan

__all__ = ["Chart", "Manifest", "Plan", "Site", "Upload", "load_plan"]
