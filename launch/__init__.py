"""Starts a command on many hosts. Each platform is a module with `describe(job)` and `run(job)`."""
