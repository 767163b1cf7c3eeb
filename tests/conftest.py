import signal

import pytest

from support.checkpoints import write_tiny_checkpoint

pytest.register_assert_rewrite(*(f"support.{name}" for name in ("simulator", "oracle", "fleet", "streams", "keyboard")))

# A shell's background job ignores SIGINT, and so would each command that a test starts and then interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def variants(tmp_path_factory):
    """For `support.families.write_variant`."""
    return tmp_path_factory.mktemp("variants")


@pytest.fixture
def own_torch_threads():
    """An engine that starts in this process sets their number."""
    import torch

    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
