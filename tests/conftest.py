import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_device_locks(tmp_path_factory):
    """So that tests neither wait for the developer's own trials nor hold them up."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COMPILE_EXPLORER_LOCK_DIR", str(tmp_path_factory.mktemp("locks")))
        yield
