import os
import signal
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 8)
# A shell starts background jobs with Ctrl-C ignored, and the tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

pytest.register_assert_rewrite("contract", "helpers")


@pytest.fixture
def third_party_data():
    folder = os.environ.get("JAXFLOW_TEST_DATA")
    if not folder:
        pytest.skip("JAXFLOW_TEST_DATA does not name a folder of third-party files")
    return Path(folder)


@pytest.fixture(autouse=True, scope="module")
def _free_executables():
    # Each executable holds memory maps, and thousands of them reach the kernel's limit.
    yield
    jax.clear_caches()
