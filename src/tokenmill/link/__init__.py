"""Reaches engines: in a thread, in a supervised child process, or as several replicas."""
