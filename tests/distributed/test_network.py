"""The routing table is a stand-in here. `make test-cluster` has two real hosts."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from benchmarks.common import free_port
from fastnoisy import FastnoisyError
from fastnoisy.distributed import network, world
from fastnoisy.distributed.network import GLOO_INTERFACE, Route, rendezvous_addresses, route_to

LOOPBACK = Route("127.0.0.1", "127.0.1.1")


def node(number, own_name, to_master=None, **variables):
    address = f"10.0.0.{number}"
    own = {"usable": Route(address, address), "loopback": LOOPBACK, "unknown": None}[own_name]
    routes = {
        "own-name": own,
        "master": to_master or Route(address, "10.0.0.1"),
        "10.0.0.2": Route(address, "10.0.0.2"),
    }
    return SimpleNamespace(routes=routes, environ={"MASTER_ADDR": "master"} | variables)


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([node(1, "usable"), node(2, "usable")], [None, None]),
        ([node(1, "loopback", LOOPBACK), node(2, "loopback", LOOPBACK)], [None, None]),  # one machine
        ([node(1, "loopback", LOOPBACK), node(2, "usable"), node(3, "usable")], ["eth1", "eth2", "eth3"]),
        ([node(1, "usable"), node(2, "unknown")], ["eth1", "eth2"]),
        ([node(1, "loopback", LOOPBACK), node(2, "loopback", GLOO_SOCKET_IFNAME="ib0")], ["eth1", "ib0"]),
    ],
)
def test_gloo_gets_the_interface_that_leads_to_the_other_nodes(monkeypatch, nodes, expected):
    here = threading.local()
    monkeypatch.setattr(network, "os", here)
    monkeypatch.setattr(network, "socket", SimpleNamespace(gethostname=lambda: "own-name"))
    monkeypatch.setattr(network, "route_to", lambda host: here.routes[host])
    monkeypatch.setattr(network, "_interface_with", lambda address: f"eth{address[-1]}")
    store = dist.HashStore()

    def run(rank):
        vars(here).update(vars(nodes[rank]))
        network.choose_gloo_interface(store, rank, len(nodes))
        return here.environ.get(GLOO_INTERFACE)

    with ThreadPoolExecutor(len(nodes)) as pool:
        assert list(pool.map(run, range(len(nodes)))) == expected


@pytest.mark.parametrize(
    ("endpoint", "route", "expected"),
    [
        ("node0:123", LOOPBACK, ("127.0.0.1:123", "node0")),
        ("10.0.0.1", Route("10.0.0.1", "10.0.0.1"), ("127.0.0.1:29400", "10.0.0.1")),
        ("node0:123", Route("10.0.0.2", "10.0.0.1"), ("node0:123", "10.0.0.2")),
        ("[fd00::1]:123", Route("fd00::2", "fd00::1"), ("[fd00::1]:123", "fd00::2")),
    ],
)
def test_a_node_announces_an_address_that_others_reach(monkeypatch, endpoint, route, expected):
    monkeypatch.setattr(network, "route_to", lambda host: route)
    assert rendezvous_addresses(endpoint) == expected


def test_the_real_route_to_loopback():
    route = route_to("127.0.0.1")
    assert route.is_loopback
    assert network._interface_with(route.source).startswith("lo")


def test_a_rank_that_never_comes_is_reported(monkeypatch):
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "RANK": "0", "WORLD_SIZE": "2"}
    monkeypatch.setattr(os, "environ", os.environ | job)
    with pytest.raises(FastnoisyError, match=r"did not all meet at 127\.0\.0\.1.*every node has started"):
        world._meet(timedelta(seconds=0.2))


def test_a_rank_that_cannot_connect_is_reported(monkeypatch):
    monkeypatch.setattr(world, "_CONNECTING", timedelta(seconds=0.2))
    with pytest.raises(FastnoisyError, match=f"cannot all connect.*{GLOO_INTERFACE}"):
        world._try_gloo(dist.HashStore(), 0, 2)
