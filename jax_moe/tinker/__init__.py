"""A server of Tinker's API. One copy of a model's weights trains its clients' adapters and samples from them.

A request goes from `http.routes` through `worker` to `service`, which calls a run's `trainer` or the one `sampler`.
"""
