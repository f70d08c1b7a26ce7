"""Two nodes whose own names resolve to loopback. They are network namespaces, with a link to nothing but each other."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

from helpers import ROOT, write_files
from local_slurm import wait_for

ADDRESSES = {"alpha": "10.77.0.1", "omega": "10.77.0.2"}
HOSTS_FILES = {
    # Here even the full name is `localhost`, which sorts first, so torchrun would make it the master's address.
    "alpha": f"127.0.0.1 localhost alpha\n{ADDRESSES['omega']} omega\n",
    # As Debian writes it.
    "omega": f"127.0.0.1 localhost\n127.0.1.1 omega\n{ADDRESSES['alpha']} alpha\n",
}
BOOT = """
hostname "$1"
mount --bind "$1.hosts" /etc/hosts
touch "$1.ready"
read -r # until the link is there
ip link set lo up
ip address add "$2/24" dev "$1"
ip link set "$1" up
exec "${@:3}"
"""


def test_the_doctor_finds_that_the_nodes_reach_each_other_and_the_data(job_variables, data, tmp_path):
    write_files(tmp_path, {f"{name}.hosts": content for name, content in HOSTS_FILES.items()})
    cluster = {"NODES": "2", "RENDEZVOUS": "alpha:29400", "RESTARTS": "0", "SUBCOMMAND": "doctor"}
    nodes = {}
    with ExitStack() as stack:
        for name, address in ADDRESSES.items():
            boot = ["unshare", "--net", "--uts", "--mount", "bash", "-ec", BOOT, "boot", name, address]
            nodes[name] = subprocess.Popen(
                [*boot, ROOT / "launchers/elastic.sh", data, "--json"],
                cwd=tmp_path,
                env=os.environ | job_variables | cluster,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=sys.stderr,
            )
            stack.callback(nodes[name].terminate)
            wait_for((tmp_path / f"{name}.ready").exists, name)
        ends = {name: [name, "netns", str(node.pid)] for name, node in nodes.items()}
        subprocess.run(["ip", "link", "add", *ends["alpha"], "type", "veth", "peer", *ends["omega"]], check=True)
        for node in nodes.values():
            node.stdin.write(b"\n")
            node.stdin.flush()
        printed = b"".join(node.communicate(timeout=300)[0] for node in nodes.values())
    assert [node.returncode for node in nodes.values()] == [0, 0]
    report = json.loads(printed)
    assert {check["detail"] for check in report["checks"] if check["check"] == "network"} == {
        f"{name} reaches all 2 ranks, with Gloo on {name}" for name in ADDRESSES
    }
    assert report["images_per_second"].keys() == {"decoding", "training"}
