"""torchrun for one machine, listening on loopback only. It takes torchrun's own arguments:

python -m olmo_rl.distributed.torchrun --nproc-per-node=4 -m olmo_rl train RECIPE
"""

import socket
import sys

import torch.distributed as dist
from torch.distributed import run

from olmo_rl.distributed.loopback import keep_collectives_on_loopback


def main(arguments: list[str]) -> None:
    keep_collectives_on_loopback()
    # torchrun's store listens on every interface, whatever its address. But it shares one that has its port already.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )
    run.main(["--master-addr=127.0.0.1", f"--master-port={store.port}", *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
