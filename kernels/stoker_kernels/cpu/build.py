"""Compiles the C kernels for this processor, once per user."""

import contextlib
import ctypes
import fcntl
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

SOURCE_DIR = Path(__file__).parent / "csrc"
# The hot loops are vectorised and unrolled by hand: -O3 only makes the first start longer.
COMMON_FLAGS = ("-O2", "-std=gnu11", "-ffp-contract=fast", "-fno-math-errno", "-fPIC", "-pthread")
COMPILE_TIMEOUT_S = 120
INSTALL_HINT = "install GCC or Clang (`apt install gcc`, or `xcode-select --install` on macOS), or point CC at one"


class BuildError(Exception):
    """The C kernels cannot be had here. The message says why, and what to do."""


def load_library(target_flags: Sequence[str] | None = None) -> ctypes.CDLL:
    """Load the kernels, building them first unless they are cached. By default they target this very processor."""
    command, macros = _find_command(target_flags)
    # The predefined macros name the compiler's version and every processor feature that it will use.
    digest = hashlib.sha256(f"{shlex.join(command)}\n{macros}".encode())
    for source in sorted(SOURCE_DIR.glob("*.[ch]")):
        digest.update(source.read_bytes())
    file_name = f"kernels-{digest.hexdigest()[:24]}.so"

    with contextlib.suppress(OSError, RuntimeError):  # RuntimeError: this user has no home directory
        return _load_or_build(command, cache_dir() / file_name)
    try:
        # A private folder, since code at a predictable path under /tmp could be anyone's.
        with tempfile.TemporaryDirectory(prefix="stoker-kernels-") as folder:
            return _load_or_build(command, Path(folder) / file_name)
    except OSError as error:
        raise BuildError(
            f"the C kernels cannot be stored and loaded ({error}); set XDG_CACHE_HOME to a folder that allows both"
        ) from error


def cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "stoker"


def _find_command(target_flags: Sequence[str] | None) -> tuple[list[str], str]:
    """The compiler with its flags, and the macros that it predefines."""
    compiler = [*(shlex.split(os.environ.get("CC", "")) or ["cc"]), *COMMON_FLAGS]
    if target_flags is None:
        native_flag = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
        with contextlib.suppress(BuildError):  # not every compiler knows its host
            return _find_command([native_flag])
    command = [*compiler, *(target_flags or ())]
    return command, _run_compiler([*command, "-dM", "-E", "-x", "c", os.devnull])


def _load_or_build(command: list[str], path: Path) -> ctypes.CDLL:
    with contextlib.suppress(OSError):
        return ctypes.CDLL(str(path))
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Workers start together: one builds while the others wait.
    with (path.parent / "kernels.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with contextlib.suppress(OSError):
            return ctypes.CDLL(str(path))
        # Built elsewhere, so that a full cache disk shows as an OSError and not as the compiler's failure.
        with tempfile.TemporaryDirectory(prefix="stoker-build-") as folder:
            built = Path(folder) / path.name
            _run_compiler([*command, "-shared", str(SOURCE_DIR / "library.c"), "-o", str(built), "-lm"])
            _write_atomically(path, built.read_bytes())
    return ctypes.CDLL(str(path))


def _write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())  # loading a truncated library is a crash, not an error
    partial.replace(path)


def _run_compiler(command: list[str]) -> str:
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=COMPILE_TIMEOUT_S
        )
    except OSError as error:
        raise BuildError(f"there is no C compiler (`{command[0]}`: {error.strerror}); {INSTALL_HINT}") from error
    except subprocess.TimeoutExpired as error:
        raise BuildError(f"`{command[0]}` did not finish in {COMPILE_TIMEOUT_S} s; {INSTALL_HINT}") from error
    if result.returncode != 0:
        lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
        reason = next((line for line in lines if "error" in line), lines[-1])
        raise BuildError(f"`{command[0]}` could not build the C kernels ({reason}); {INSTALL_HINT}")
    return result.stdout
