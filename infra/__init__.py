"""The platform: one file, one plan, applied by Pulumi or written as Terraform."""
