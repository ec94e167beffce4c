from tests.support.pool_fixtures import calls, new_harness  # noqa: F401
