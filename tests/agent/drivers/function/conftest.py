from tests.support.pool_fixtures import calls, new_rig  # noqa: F401
