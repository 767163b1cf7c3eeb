"""`stoker init`, `invite` and `join`."""

import asyncio
import secrets
import shlex
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from stoker_agent.renewal.difference import entry_of
from stoker_agent.renewal.own_file import OwnFile, load_as
from stoker_console.cli.common import FleetOption, fleet_file_of, parsed, say
from stoker_console.setting_up import files
from stoker_console.setting_up.files import AGENT_PORT, CA_KEY_NAME, GATEWAY_PORT, HOST_FILE_NAMES
from stoker_console.setting_up.invitation import Invitation, Welcome, accept, await_guest, read_code
from stoker_core.errors import StokerError
from stoker_core.host import expand_home
from stoker_fleet.certificates import Pair, make_ca, make_host, make_request, sign_request
from stoker_fleet.config import NodeEntry, host_and_port
from stoker_fleet.fleet_file.files import FILE_NAME, FleetFileError, read_fleet_text

_INVITATION_PORT = 7101

FolderArgument = Annotated[Path, typer.Argument(help="Where this host's files go, such as /etc/stoker.")]
PortOption = Annotated[int, typer.Option(min=1, max=65_535, metavar="N", help="Of the node's agent.")]
WorkersOption = Annotated[int, typer.Option(min=0, max=64, metavar="N", help="Mixed workers, which take GPUs in turn.")]
AlsoOption = Annotated[
    list[str] | None, typer.Option("--also", metavar="NAME", help="A further name for its certificate. Repeatable.")
]


def init(
    folder: FolderArgument,
    model: Annotated[str, typer.Option(metavar="SOURCE", help="A Hugging Face id, or a folder that every host has.")],
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The name or address at which others reach this host.")],
    networks: Annotated[
        list[str] | None, typer.Option("--trust", metavar="CIDR", help="The fleet's private network. Repeatable.")
    ] = None,
    name: Annotated[str, typer.Option(help="The fleet's.")] = "fleet",
    node: Annotated[str | None, typer.Option(metavar="ID", help="This node's id. Default: the host's name.")] = None,
    workers: WorkersOption = 1,
    port: PortOption = AGENT_PORT,
    gateway_port: Annotated[int, typer.Option(min=1, max=65_535, metavar="N", help="For clients.")] = GATEWAY_PORT,
    state_dir: Annotated[str, typer.Option(metavar="DIR", help="On every host.")] = "/var/lib/stoker",
    also: AlsoOption = None,
) -> None:
    """Write a new fleet's file, token and certificates, with this host as its first node."""
    folder, node = expand_home(folder).absolute(), node or socket.gethostname().partition(".")[0]
    source = str(local.absolute()) if (local := expand_home(model)).is_dir() else model
    text = files.fleet_text(name, source, networks or [], state_dir)
    text += files.node_text(node, host, port, gateway_port, workers)
    paths = _make_room(folder, (*HOST_FILE_NAMES, CA_KEY_NAME))
    config = load_as(folder / FILE_NAME, text)
    ca = make_ca(config.name)
    own = make_host(ca, _names_of(config.nodes[0], also))
    contents = (text.encode(errors="replace"), f"{secrets.token_urlsafe(32)}\n".encode(), ca.certificate, *own, ca.key)
    files.write_new(dict(zip(paths, contents, strict=True)))
    say([f"Wrote {', '.join(path.name for path in paths)} in {folder}.", *_how_to_start(folder, node)], as_json=False)


def invite(
    context: typer.Context,
    node: Annotated[str, typer.Argument(help="The new node's id; best its host's name.")],
    host: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Where others reach it. Leave out if the file has the node.")
    ] = None,
    workers: WorkersOption = 1,
    port: PortOption = AGENT_PORT,
    gateway_port: Annotated[
        int | None, typer.Option(min=1, max=65_535, metavar="N", help="Give it a gateway, on this port.")
    ] = None,
    also: AlsoOption = None,
    at: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where to wait. Default: the first node's host, port 7101.")
    ] = None,
    minutes: Annotated[float, typer.Option(min=0, max=1440, metavar="N", help="Until it expires.")] = 15.0,
    fleet: FleetOption = None,
) -> None:
    """Print a `stoker join` command that works once, and wait for it. Run it where the CA's key is."""
    file = OwnFile(fleet_file_of(context, fleet))
    config = file.load(file.text)
    if config.tls is None:
        raise StokerError(f"{file.path} has no [tls], so the token cannot be sent safely: copy its files by hand")
    if (entry_of(config, node) is None) != (host is not None):
        problem = f"the file already has {node}, so leave it out" if host else "a new node needs one"
        raise typer.BadParameter(problem, param_hint="--host")
    addition = files.node_text(node, host, port, gateway_port, workers) if host else ""
    ca_file = Path(config.tls.ca_file)
    ca = Pair(_read(ca_file), _read(ca_file.with_name(CA_KEY_NAME)))
    try:
        address = host_and_port(f"https://{at}") if at else (host_and_port(config.nodes[0].url)[0], _INVITATION_PORT)
    except ValueError:
        raise typer.BadParameter("it is HOST:PORT", param_hint="--at") from None

    def welcome_for(signing_request: bytes) -> Welcome:
        file.text = read_fleet_text(file.path)  # others may have joined meanwhile
        new = file.load(text := file.text + addition)
        if (entry := entry_of(new, node)) is None:
            raise StokerError(f"{file.path} no longer has {node}")
        certificate = sign_request(ca, signing_request, _names_of(entry, also))
        return Welcome(node, text, certificate, [_read(path) for path in files.shared_files(new, node)])

    def admit(signing_request: bytes) -> Welcome:
        welcome = welcome_for(signing_request)
        if addition:
            file.replace(welcome.text)
        return welcome

    def announce(invitation: Invitation) -> None:
        heading = f"Within {minutes:g} min, run this on {node}. It gives the fleet's token to the first who does:"
        say([heading, shlex.join(["stoker", "join", str(file.path.parent), invitation.code])], as_json=False)

    welcome_for(make_request()[0])  # a rehearsal, so that a mistake shows here and now
    asyncio.run(await_guest(ca, address, 60 * minutes, announce, admit))
    say([f"{node} has its files. Start its agent, and then run `stoker apply` here."], as_json=False)


def join(folder: FolderArgument, code: Annotated[str, typer.Argument(help="What `stoker invite` printed.")]) -> None:
    """Get this host its fleet file, token and certificate. Its key is made here, and never sent."""
    invitation = parsed(read_code, code, "CODE")
    folder = expand_home(folder).absolute()
    _make_room(folder, HOST_FILE_NAMES)  # before the invitation is spent
    signing_request, key = make_request()
    welcome = asyncio.run(accept(invitation, signing_request))
    config = load_as(folder / FILE_NAME, welcome.text)
    assert config.tls is not None
    shared = dict(zip(files.shared_files(config, welcome.node), welcome.shared, strict=True))
    missing = {path: content for path, content in shared.items() if not path.is_file() or _read(path) != content}
    own = {Path(config.tls.cert_file): welcome.certificate, Path(config.tls.key_file): key}
    files.write_new({folder / FILE_NAME: welcome.text.encode(), **missing, **own})
    say([f"This host is {welcome.node} of {config.name}.", *_how_to_start(folder, welcome.node)], as_json=False)


def _make_room(folder: Path, names: Sequence[str]) -> list[Path]:
    files.check_free(paths := [folder / name for name in names])
    files.write_new({paths[0]: b""})  # shows that it can be written
    paths[0].unlink()
    return paths


def _names_of(entry: NodeEntry, also: list[str] | None) -> list[str]:
    urls = [entry.url, *([entry.gateway.url] if entry.gateway else [])]
    return [*(host_and_port(url)[0] for url in urls), *(also or ())]


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise FleetFileError(f"cannot read {path}: {error.strerror}") from error


def _how_to_start(folder: Path, node: str) -> list[str]:
    command = shlex.join(["stoker", "agent", "--fleet", str(folder / FILE_NAME), "--node", node])
    return [f"Start its agent with systemd, or with: {command}"]
