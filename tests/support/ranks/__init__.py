"""The checks that the processes of a test job run. Each asserts on its own rank's shards."""
