"""Continuous batching. Start at `engine`: it asks `scheduler` what to run, and `runner` runs that on the device."""
