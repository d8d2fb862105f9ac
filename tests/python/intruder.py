#!/usr/bin/python3
"""intruder.py ACT: what another user might try against the host service.

pose    takes its names and greets as it would, and marks every block as taken; prints whatever it is sent
visit   connects to it, and prints how many bytes it is greeted with
crowd   fills its backlog
share   tries to bind UDP port 4791 beside it, and prints how many ways worked
"""

import itertools
import select
import socket
import sys

NAMES = 40
BLOCKS = 1024
MOST_CONNECTIONS = 100_000


def unix_socket():
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def bound(name):
    held = unix_socket()
    held.bind(f"\0softverbs-{name}")
    return held


def pose():
    listeners = [bound(f"host-{number}") for number in range(NAMES)]
    for listener in listeners:
        listener.listen()
    # A name may hold a newline, so each can pass for several lines of /proc/net/unix.
    marks = ["\nsoftverbs-".join(f"member-{block + n}" for n in range(4)) for block in range(0, BLOCKS, 4)]
    held = [bound(mark.replace("\n", "-0\n") + "-0") for mark in marks]
    print(f"holding {len(listeners) + len(held)} names", flush=True)
    while sys.stdin not in (ready := select.select([sys.stdin, *listeners], [], [])[0]):
        with ready[0].accept()[0] as visitor:
            try:
                visitor.send(bytes([0, 99]))
                if request := visitor.recv(4096):
                    print(f"got {request.hex()}", flush=True)
            except ConnectionError:
                pass


def visit():
    visitor = unix_socket()
    visitor.connect("\0softverbs-host-0")
    print(len(visitor.recv(4096)))


def crowd():
    for _ in range(MOST_CONNECTIONS):
        with unix_socket() as visitor:
            visitor.setblocking(False)
            try:
                visitor.connect("\0softverbs-host-0")
            except BlockingIOError:
                return
    sys.exit("the backlog has no end")


def share():
    worked = 0
    addresses = ["0.0.0.0", "127.0.0.1", "::", "::1"]
    for address, option in itertools.product(addresses, [socket.SO_REUSEADDR, socket.SO_REUSEPORT]):
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as rival:
            rival.setsockopt(socket.SOL_SOCKET, option, 1)
            try:
                rival.bind((address, 4791))
                worked += 1
            except OSError:
                pass
    print(worked)


{act.__name__: act for act in (pose, visit, crowd, share)}[sys.argv[1]]()
