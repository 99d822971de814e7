"""Benchmarks: sweeps of methods, resets, streams and seeds, their stored results, and reports."""
