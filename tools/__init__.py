"""Helpers for the demo, the system tests and the benchmarks."""
