"""Renders a plan as Pulumi resources."""
