"""The device tests again on drivers that share no code with PoCL."""

import os
import sys
from pathlib import Path

import pytest
from opencl_drivers import TESTS, python

SUITES = ["test_devices_agree.py", "test_scalar_ops.py", "test_large_shapes.py"]
SUITES += ["opencl/test_schedules.py", "opencl/test_training.py", "../tracing"]
SUITES += ["gpu/test_schedules.py", "gpu/test_running.py", "gpu/test_traffic.py"]
SUITES += ["gpu/test_quantized_products.py"]


def rusticl():
    listing = Path("/etc/OpenCL/vendors/rusticl.icd")
    if not listing.exists():
        pytest.skip("apt-get install mesa-opencl-icd")
    return {"OCL_ICD_VENDORS": str(listing), "RUSTICL_ENABLE": "llvmpipe"}


def intel():
    """The only one here with half arithmetic. GINGHAM_TESTS_INTEL names another environment."""
    library = Path(os.environ.get("GINGHAM_TESTS_INTEL", sys.prefix), "lib", "libintelocl.so")
    if not library.exists():
        pytest.skip("pip install intel-opencl-rt intel-cmplr-lib-rt")
    return {"OCL_ICD_VENDORS": str(library)}


@pytest.mark.slow
@pytest.mark.parametrize("driver", [rusticl, intel])
def test_the_device_tests_pass(driver):
    paths = [TESTS / "backends" / suite for suite in SUITES]
    selection = "opencl:0 and not long and not 150"  # the short runs of the random tests
    variables = driver() | {"GINGHAM_TESTS_NEED_OPENCL": "1"}
    done = python("-m", "pytest", "-q", "-m", "", "-k", selection, *paths, variables=variables)
    print(done.stdout)
