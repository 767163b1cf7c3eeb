"""Whether Mooncake loads here, and if not, the line that installs it."""

import sys
from typing import Any

from stoker_core.errors import StokerError

_VERSION = "0.3.13.post1"


def load_transfer_engine() -> Any:
    try:
        from mooncake.engine import TransferEngine
    except ModuleNotFoundError as error:
        raise StokerError(
            f"Mooncake is not installed. Run: {sys.executable} -m pip install "
            f"mooncake-transfer-engine-non-cuda=={_VERSION} (on a GPU host, use Stoker's cuda12 or cuda13 extra)"
        ) from error
    except ImportError as error:
        raise StokerError(
            f"Mooncake cannot load ({error}). Run: sudo apt-get install libibverbs1 libcurl4 libnuma1"
        ) from error
    return TransferEngine
