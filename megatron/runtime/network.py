"""This host's addresses and interfaces."""

import fcntl
import ipaddress
import os
import resource
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path

from megatron.errors import UserError

LOOPBACK = "127.0.0.1"
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
_GET_INTERFACE_ADDRESS = 0x8915  # Linux's SIOCGIFADDR
_OTHER_FILES, _ROOM_FACTOR, _FEWEST_FILES = 64, 8, 4096


def is_loopback(address: str) -> bool:
    """Whether an address is literally loopback. A host's name is not resolved: hosts disagree."""
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address.lower() == "localhost"


def local_address(connection: socket.socket) -> str:
    return connection.getsockname()[0].removeprefix("::ffff:")


def address_towards(host: str) -> str | None:
    """The local address that traffic to `host` leaves from. No packet is sent."""
    for family, address in _resolve(host):
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 1))
            return local_address(probe)
    return None


def is_own(host: str) -> bool:
    """Whether a name or address leads to this host."""
    return any(
        is_loopback(address) or address_towards(address) == address for _, address in _resolve(host)
    )


def listen_or_explain(address: str | None, port: int) -> socket.socket:
    """Listen on one address, or with None on all. Raises `UserError` if the port is taken."""
    if address is None:
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
    else:
        both, family = False, socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        return socket.create_server(
            (address or "", port), family=family, backlog=1 << 16, dualstack_ipv6=both
        )
    except OSError as error:
        raise UserError(
            f"master_port: cannot listen on port {port}: {os.strerror(error.errno or 0)}. "
            "Choose another, or remove the key."
        ) from None


def allow_open_files(sockets: int, purpose: str) -> None:
    """Raise this process's limit on open files, which is usually 1,024, as far as it may go."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = sockets + _OTHER_FILES
    if 0 <= hard < needed:
        raise UserError(
            f"{purpose} needs {needed} open files, but the hard limit on {socket.gethostname()} is "
            f"{hard}. Raise `ulimit -Hn` there."
        )
    # With room for several process groups, each of which may connect to every rank.
    wanted = max(_ROOM_FACTOR * needed, _FEWEST_FILES)
    if 0 <= soft < wanted:
        allowed = wanted if hard < 0 else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))


def interface_towards(host: str) -> str | None:
    address = address_towards(host)
    if address is None:
        return None
    if is_loopback(address):
        return LOOPBACK_INTERFACE
    return _interfaces().get(ipaddress.ip_address(address).packed)


def _resolve(host: str) -> list[tuple[socket.AddressFamily, str]]:
    """A host's addresses, IPv4 first."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError):
        return []
    return sorted((family, str(address[0])) for family, *_, address in found)


def _interfaces() -> dict[bytes, str]:
    """The interfaces' names by address. Empty except on Linux."""
    names = {}
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                request = struct.pack("256s", name.encode())
                names[fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, request)[20:24]] = name
    with suppress(OSError):
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            address, *_, name = line.split()
            names[bytes.fromhex(address)] = name
    return names
