from tests.support.pool_fixtures import kernels, new_harness, pytest_generate_tests  # noqa: F401
