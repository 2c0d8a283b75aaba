"""Benchmarks of fastcnn against stock PyTorch: the code behind `fastcnn bench`."""
