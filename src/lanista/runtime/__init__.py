"""Processes, threads and devices."""
