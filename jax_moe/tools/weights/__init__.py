"""Checkpoints that need no download: seeded ones of the published shapes, and a small trained one."""
