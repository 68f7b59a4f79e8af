"""Renders a plan as Terraform stacks."""
