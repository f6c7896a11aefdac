"""Continuous batching: `core` asks `scheduler` what to run, and `runner` runs it on the device."""
