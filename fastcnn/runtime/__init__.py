"""Runs ops: as execution plans, as `torch.library` operators for tracers, or on stock torch."""
