"""Selects GPU kernels: by a cost model at first, and by timing once a problem has recurred."""
