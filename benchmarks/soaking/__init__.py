"""The modes of soak.py."""
