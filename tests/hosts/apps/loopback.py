"""Keeps Lightning's ranks on loopback. Torch's store would listen on every interface."""

import os
import socket
import sys

import torch.distributed


def store(**options):
    if options.get("is_master"):
        options["master_listen_fd"] = socket.create_server(("127.0.0.1", options["port"])).detach()
    return torch.distributed.TCPStore(**options)


def keep_to_loopback():
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    sys.modules["torch.distributed.rendezvous"].TCPStore = store
