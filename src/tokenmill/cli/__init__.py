"""The tokenmill command."""
