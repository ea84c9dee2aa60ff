"""Plumbing that knows nothing of placement: text, YAML, schemas and retries."""
