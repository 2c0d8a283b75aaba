"""The pipeline from a model's structure to execution plans.

An importer builds an `ir.Graph`. `fusion` and `layout` rewrite it once. For each signature of its
inputs, `lowering` selects kernels, `partition` groups them, and `compiled_graph` runs the result.
"""
