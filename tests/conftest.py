import os
import signal
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

# Nearly all of the suite's time is compiling. Set XLA_FLAGS, even to nothing, for XLA's defaults.
_QUICK = "--xla_backend_optimization_level=1 --xla_cpu_parallel_codegen_split_count=1"
_OLDER = " --xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11))
os.environ.setdefault("XLA_FLAGS", f"{_QUICK} --xla_llvm_disable_expensive_passes=true{_OLDER}")
jax.config.update("jax_num_cpu_devices", 8)
# Many tests compile the same programs, and a second run of the suite compiles hardly any.
_CACHE = Path(__file__).parent.parent / ".jax-cache" / jax.__version__
jax.config.update("jax_compilation_cache_dir", str(_CACHE))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
# The manual's recipes read local files, and must neither call a hub nor fill the user's cache.
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(_CACHE.with_name("huggingface"))}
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
