"""The handshake in which a launcher and an agent prove to each other that they hold the same key.

Each side sends an HMAC of two fresh random numbers, so the key itself never crosses the network.
"""

import hmac
import secrets
import socket
from collections.abc import Sequence

from megatron.launch.ipc.channel import Channel
from megatron.launch.ipc.messages import Challenge, Hello, Refusal, Welcome
from megatron.runtime import network

_SECONDS, _BYTES = 30, 4096


class HandshakeRefused(Exception):
    """The launcher at that address leads another job."""


def new_key() -> str:
    return secrets.token_hex(32)


def connect(
    address: str, port: int, key: str, host: str | None = None, node_rank: int | None = None
) -> Channel:
    """Connect to the launcher as an agent. Raises `OSError` if no launcher answers."""
    connection = socket.create_connection((address, port), _SECONDS)
    channel = Channel(connection)
    try:
        if not isinstance(challenge := channel.receive(_BYTES), Challenge):
            raise ConnectionError("the program at that address is not a deepy launcher")
        nonce, own_address = new_key(), network.local_address(connection)
        proof = _proof(key, "agent", challenge.nonce, nonce)
        channel.send(Hello(host, socket.gethostname(), own_address, node_rank, nonce, proof))
        if not isinstance(answer := channel.receive(_BYTES), Welcome | Refusal):
            raise ConnectionError("the launcher hung up")
        expected = _proof(key, "launcher", challenge.nonce, nonce)
        if not (isinstance(answer, Welcome) and _matches(answer.proof, expected)):
            raise HandshakeRefused
    except BaseException:
        channel.close()
        raise
    connection.settimeout(None)
    return channel


def accept(channel: Channel, started_key: str, peer_keys: Sequence[str]) -> Hello | None:
    """Authenticate a connection to the launcher. None for a stranger, such as a port scanner."""
    channel.socket.settimeout(_SECONDS)
    channel.send(Challenge(nonce := new_key()))
    if not isinstance(hello := channel.receive(_BYTES), Hello):
        return None
    for key in peer_keys if hello.host is None else [started_key]:
        if _matches(hello.proof, _proof(key, "agent", nonce, hello.nonce)):
            channel.send(Welcome(_proof(key, "launcher", nonce, hello.nonce)))
            channel.socket.settimeout(None)
            return hello
    channel.send(Refusal())
    return None


def _proof(key: str, side: str, launchers_nonce: object, agents_nonce: object) -> str:
    text = ascii([side, launchers_nonce, agents_nonce])
    return hmac.new(key.encode(), text.encode(), "sha256").hexdigest()


def _matches(given: object, expected: str) -> bool:
    return hmac.compare_digest(ascii(given), ascii(expected))
