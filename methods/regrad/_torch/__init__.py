"""What relies on torch's internals, and may break with a new release. Each part has a test."""
