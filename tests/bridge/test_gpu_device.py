"""What the bridge reads off the card and its libraries."""

from importlib import metadata

import jax
import pytest

from bridge.interop import card, cublas_version

pytestmark = pytest.mark.gpu


def test_the_compute_capability_is_the_one_that_jax_sees():
    major, minor = card().capability
    assert f"{major}.{minor}" == jax.local_devices()[0].compute_capability


def test_the_cublas_release_is_the_installed_one():
    major, minor = cublas_version()
    assert metadata.version("nvidia-cublas").startswith(f"{major}.{minor}.")
