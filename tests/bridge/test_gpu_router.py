"""The router's two Triton kernels."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from bridge.experts import router

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("count", "experts"), [(1, 32), (33, 128), (5, 6)])
def test_the_fused_router_against_pytorch(count, experts):
    torch.manual_seed(0)
    x, scale, weight, bias = (torch.randn(s).bfloat16() for s in ((count, 2880), 2880, (experts, 2880), experts))
    weight, valid = weight / 64, np.arange(count) != 2
    normed = torch.nn.functional.rms_norm(x.float(), [2880], scale.float(), 1e-5)
    arrays = [jnp.asarray(each.float().numpy(), jnp.bfloat16) for each in (x, scale, weight, bias)]
    got_x, ids, gates = router.fused(None, 1e-5, 4)(arrays[0], jnp.asarray(valid), *arrays[1:])
    np.testing.assert_allclose(np.float32(got_x), normed, rtol=2**-8)
    top = (torch.tensor(np.float32(got_x)) @ weight.float().T + bias.float()).topk(4)
    np.testing.assert_array_equal(ids, np.where(valid[:, None], top.indices, -1))
    np.testing.assert_allclose(gates, top.values.softmax(1), atol=1e-5)
