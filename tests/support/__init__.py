"""Shared test code: problems, float64 references and the kernel harness."""
