"""Starts two NCCL ranks, even on one GPU."""

import torch

from tests.helpers import TRAIN, free_port


def two_ranks(start, words, **options):
    """Two NCCL ranks: on two cards, or as two nodes that share one and talk over sockets."""
    port, cards = free_port(), torch.cuda.device_count()
    return [
        start(
            *words(node, port),
            env={
                "CUDA_VISIBLE_DEVICES": str(node % cards),
                "NCCL_HOSTID": f"node{node}",
                "NCCL_SOCKET_IFNAME": "lo",
            },
            **options,
        )
        for node in (0, 1)
    ]


def by_hand(*overrides):
    def words(node, port):
        nodes = ["launcher=torchrun", "trainer.nodes=2", "launcher.address=127.0.0.1"]
        return [*TRAIN, *nodes, f"launcher.port={port}", f"launcher.node_rank={node}", *overrides]

    return words
