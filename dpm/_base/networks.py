"""Where dpm listens for other hosts, and how they find it."""

import contextlib
import errno
import ipaddress
import os
import select
import socket
import time
from collections.abc import Sequence
from typing import NamedTuple

from dpm._base import host_lists

EVERYWHERE, _OFF = "all", "off"  # values of DPM_LISTEN
BACKLOG = 4096
_ALLOCATIONS = "SLURM_JOB_ID", "PBS_JOBID", "PBS_NODEFILE", "LSB_JOBID", "PE_HOSTFILE"
_HEAD_START_SECONDS = 0.1  # of each address over the next


class Endpoint(NamedTuple):
    host: str
    port: int
    others: Sequence[str] = ()  # addresses to try too, since a name need not lead there


def is_in_allocation() -> bool:
    return any(name in os.environ for name in _ALLOCATIONS)


def split_port(where: str) -> tuple[str, str, str]:
    return where.rpartition(":") if where.count(":") == 1 else (where, "", "0")


def names_one_host(host: str) -> bool:
    return host not in (EVERYWHERE, _OFF, "0.0.0.0", "::")


def is_asked_for() -> bool:
    return os.environ.get("DPM_LISTEN", "") not in ("", _OFF)


def chosen(spans_hosts: bool = False) -> str | None:
    """Return where to listen, if at all."""
    default = EVERYWHERE if spans_hosts or is_in_allocation() else _OFF
    where = os.environ.get("DPM_LISTEN") or default
    return None if where == _OFF else where


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def list_own_addresses() -> list[str]:
    """Those that another host could use, with IPv4 first."""
    import psutil

    listed = [it for each in psutil.net_if_addrs().values() for it in each]
    return [
        it.address
        for family in (socket.AF_INET, socket.AF_INET6)
        for it in listed
        if it.family == family and "%" not in it.address and not _is_loopback(it.address)
    ]


def _listen(host: str, port: int) -> tuple[socket.socket, Endpoint]:
    if names_one_host(host):
        family, _, _, _, address = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0]
        # Debian gives the host's own name the address 127.0.1.1.
        if host_lists.is_loopback(host) or not _is_loopback(str(address[0])):
            listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
            return listener, Endpoint(*listener.getsockname()[:2])
    has_ipv6 = host != "0.0.0.0" and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
    listener = socket.create_server(
        ("", port), family=family, backlog=BACKLOG, dualstack_ipv6=has_ipv6
    )
    return listener, Endpoint(socket.gethostname(), listener.getsockname()[1], list_own_addresses())


def listen(where: str) -> tuple[socket.socket, Endpoint]:
    host, _, port = split_port(where)
    try:
        return _listen(host, int(port))
    except (OSError, ValueError, OverflowError) as error:
        raise ValueError(
            f"cannot listen on {where!r} ({error}). DPM_LISTEN must be {EVERYWHERE}, {_OFF}, or a "
            "name or an address of this host, with :PORT if you need a fixed one"
        ) from None


def _is_own(address: str) -> bool:
    """Hosts can have an address in common, such as that of a bridge for containers."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # which sends nothing
        return _is_loopback(address) or probe.getsockname()[0] == address
    return False


def _list_addresses(endpoint: Endpoint) -> list[str]:
    named: list[str] = []
    with contextlib.suppress(OSError):
        found = socket.getaddrinfo(endpoint.host, None, type=socket.SOCK_STREAM)
        named = [str(it[4][0]) for it in found]
    addresses = list(dict.fromkeys([*named, *endpoint.others]))
    return [it for it in addresses if not _is_own(it)] or addresses


def _begin_connecting(address: str, port: int) -> socket.socket:
    sock = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    sock.setblocking(False)
    if (code := sock.connect_ex((address, port))) not in (0, errno.EINPROGRESS):
        sock.close()
        raise OSError(code, os.strerror(code))
    return sock


def dial(endpoint: Endpoint, seconds: float) -> socket.socket:
    """Connect to the address that answers first. A firewall may keep the others silent."""
    if not endpoint.others:
        return socket.create_connection(endpoint[:2], seconds)
    addresses, deadline = _list_addresses(endpoint), time.monotonic() + seconds
    poller, pending, errors = select.poll(), dict[int, socket.socket](), list[OSError]()
    try:
        while addresses or pending:
            if (left := deadline - time.monotonic()) < 0:
                raise TimeoutError
            if addresses:
                try:
                    sock = _begin_connecting(addresses.pop(0), endpoint.port)
                except OSError as error:
                    errors.append(error)
                    continue
                pending[sock.fileno()] = sock
                poller.register(sock, select.POLLOUT)
            for descriptor, _ in poller.poll(1e3 * (_HEAD_START_SECONDS if addresses else left)):
                poller.unregister(descriptor)
                sock = pending.pop(descriptor)
                if not (code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)):
                    return sock
                sock.close()
                errors.append(OSError(code, os.strerror(code)))
        raise errors[0]
    finally:
        for sock in pending.values():
            sock.close()
