"""The series of /metrics."""
