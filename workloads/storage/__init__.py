"""The store: Azure Blob, S3 or a folder, and what Tuneyard keeps in it."""
