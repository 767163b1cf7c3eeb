import pytest

from matrix.rows import SEED, SLICE, pairwise_rows

pytest.register_assert_rewrite("matrix.chats")


def pytest_addoption(parser):
    parser.addoption("--matrix", type=int, nargs="?", const=SEED, metavar="SEED", help="Every row, not only the slice.")


def pytest_generate_tests(metafunc):
    if "row" in metafunc.fixturenames:
        seed = metafunc.config.getoption("--matrix", None)  # it exists only if this folder is named
        metafunc.parametrize("row", SLICE if seed is None else pairwise_rows(seed), ids=str)
