#!/usr/bin/python3
"""udp_pipe.py OWN PEER: sends each line of hex from OWN's port 4791 to PEER's, and prints what comes back."""

import os
import socket
import sys
import threading

PORT = 4791
IP_MTU_DISCOVER, IP_PMTUDISC_DO = 10, 2


def print_arrivals():
    while True:
        datagram, (_, port) = link.recvfrom(9000)
        os.write(1, f"{port} {datagram.hex()}\n".encode())


link = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
# The IP ID is then 0, which the ICRC covers.
link.setsockopt(socket.IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO)
link.bind((sys.argv[1], PORT))
print("ready", file=sys.stderr, flush=True)
threading.Thread(target=print_arrivals, daemon=True).start()
for line in sys.stdin:
    link.sendto(bytes.fromhex(line), (sys.argv[2], PORT))
