"""Prints the address and the port at which rank 0 will listen. multinode.sh runs it on that node.

A MASTER_ADDR or MASTER_PORT that you have exported is kept, if it can work in this job.
"""

import os
import re
import socket
import subprocess
import sys


def can_listen(address: str, port: int = 0) -> bool:
    try:
        family = socket.getaddrinfo(address or "0.0.0.0", port)[0][0]
        socket.create_server((address, port), family=family).close()
    except OSError:
        return False
    return True


def reaches_this_node(address: str) -> bool:
    is_loopback = address == "localhost" or address.startswith(("127.", "::1", "0.0.0.0"))
    has_other_nodes = os.environ["SLURM_JOB_NUM_NODES"] != "1"
    return can_listen(address) and not (is_loopback and has_other_nodes)


def address_of_this_node() -> str:
    """A node's name may not resolve, so SLURM is asked first. With PrivateData, it will not say."""
    name = os.environ["SLURMD_NODENAME"]
    node = subprocess.run(["scontrol", "show", "node", name], capture_output=True, text=True)
    if found := re.search(r"NodeAddr=(\S+)", node.stdout):
        return found[1]
    return name if can_listen(name) else socket.gethostname()


def main() -> None:
    address, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if not (address and reaches_this_node(address)):
        wish, address = address, address_of_this_node()
        if wish and wish != address:
            notice = f"MASTER_ADDR={wish} does not lead to rank 0's node. Using {address}."
            print(notice, file=sys.stderr)
    if port and not can_listen("", int(port)):
        print(f"MASTER_PORT={port} is taken. Using a free port.", file=sys.stderr)
        port = None
    print(address, port or socket.create_server(("", 0)).getsockname()[1])


if __name__ == "__main__":
    main()
