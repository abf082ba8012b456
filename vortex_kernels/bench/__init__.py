"""Benchmarks: each measures our call beside a baseline in the same run."""
