"""The fleet file's `store`. No message repeats it, since a wrong one may hold a password."""

from urllib.parse import parse_qsl, urlsplit

_FORM = "store must be of the form postgresql://USER@HOST:PORT/DATABASE"


def check_store(url: str | None, password_file: str | None) -> None:
    """Raises `ValueError`."""
    if url is None:
        if password_file:
            raise ValueError("store_password_file needs store")
        return
    try:
        parts = urlsplit(url)
    except ValueError:
        raise ValueError(_FORM) from None
    if not url.startswith(("postgresql://", "postgres://")) or len(url.split()) > 1:
        raise ValueError(_FORM)
    user = url.partition("://")[2].rpartition("@")[0]  # a password may hold what would end the host's part
    options = [name.lower() for name, _ in parse_qsl(parts.query, keep_blank_values=True)]
    if ":" in user or any("password" in name or "secret" in name for name in options):
        raise ValueError("store must hold no password: put it in a file, and name that as store_password_file")
    if not parts.path.strip("/") or "#" in url:
        raise ValueError(_FORM)
