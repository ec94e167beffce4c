from tests.support.pool_fixtures import new_rig, pytest_generate_tests  # noqa: F401
