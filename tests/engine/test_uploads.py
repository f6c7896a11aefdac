import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_moe.engine.uploads import Uploader


@jax.jit
def slow_zero(x):
    return jax.lax.fori_loop(0, 5000, lambda _, x: jnp.tanh(x @ x), x).sum().astype(jnp.int32)


@pytest.mark.any_device
def test_later_uploads_do_not_overwrite_one_that_a_busy_device_has_yet_to_read():
    first = np.zeros(1024, np.int32)
    uploader = Uploader(first, jax.local_devices()[0])
    x = jnp.zeros((64, 64))
    jax.block_until_ready(uploader.upload(first) + slow_zero(x))  # Compiling would give the device time to catch up.

    zero = slow_zero(x)
    read = [uploader.upload(np.full(1024, number, np.int32)) + zero for number in range(8)]
    assert [set(each.tolist()) for each in read] == [{number} for number in range(8)]
