import dpm
import pytest


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """Two workers, which the tests of a file share."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DPM_DIR", str(tmp_path_factory.mktemp("names")))
        made = dpm.Executor(2)
    with made:
        yield made


@pytest.fixture
def gate(tmp_path):
    yield tmp_path / "gate"
    (tmp_path / "gate").touch()


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"
