"""Python runs this at the start of each process that a default test starts, since `conftest.py` puts it on the path."""

import gc

# At the usual threshold, a sixth of the time to import JAX and torch goes into collections that find no garbage.
gc.set_threshold(100_000)
