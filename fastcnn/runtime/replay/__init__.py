"""Replays host-bound execution plans as CUDA graphs."""
