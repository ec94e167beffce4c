from tests.support.pool_fixtures import new_harness, pytest_generate_tests  # noqa: F401
