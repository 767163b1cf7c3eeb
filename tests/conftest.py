import pytest

from support.checkpoints import write_tiny_checkpoint

pytest.register_assert_rewrite("support.simulator", "support.oracle", "support.fleet", "support.streams")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("tiny-llama"))
