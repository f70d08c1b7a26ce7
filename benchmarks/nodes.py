"""The bytes that each node fetches from object storage, counted by an S3 server on loopback. It prints JSON.

    python -m benchmarks.nodes DATA [--nodes 2] [--ranks-per-node 2] [flags of `fastnoisy train`]

Each node is a torchrun agent with a cache and an access key of its own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import ROOT, free_port
from fastnoisy.shards.dataset import Dataset
from tests.support.s3_server import s3_server


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--nodes", type=int, default=2)
    parser.add_argument("--ranks-per-node", type=int, default=2)
    options, flags = parser.parse_known_args()
    total = sum(s["bytes"] for s in Dataset(options.data).manifest["shards"] if not s["name"].startswith("test"))
    with s3_server() as server, tempfile.TemporaryDirectory() as scratch:
        server.fs.put(f"{options.data.resolve()}/", "bucket/data", recursive=True)
        launcher = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            f"--nnodes={options.nodes}",
            "--master-addr=127.0.0.1",
        ]
        launcher += [f"--master-port={free_port()}", f"--nproc-per-node={options.ranks_per_node}"]
        nodes = [
            subprocess.Popen(
                [
                    *launcher,
                    f"--node-rank={node}",
                    "-m",
                    "fastnoisy",
                    "train",
                    "s3://bucket/data",
                    f"{scratch}/run",
                    *flags,
                ],
                env=os.environ | {"AWS_ACCESS_KEY_ID": f"node{node}", "FASTNOISY_CACHE": f"{scratch}/{node}"},
                cwd=ROOT,
            )
            for node in range(options.nodes)
        ]
        if any([node.wait() for node in nodes]):  # noqa: C419 (waits for all)
            sys.exit("A node failed.")
    shares = {node: sum(sizes) / total for node, sizes in sorted(server.sent.items())}
    print(json.dumps({"bytes_of_train_and_val": total, "share_fetched": shares}, indent=1))


if __name__ == "__main__":
    main()
