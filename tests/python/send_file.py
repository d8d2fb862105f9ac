#!/usr/bin/python3
"""send_file.py SOURCE DESTINATION FILE ROUNDS: sends each line of hex in FILE from port 4790 to port 4791.

It does so ROUNDS times, as fast as it can, and says when each round is over.
"""

import socket
import sys

IP_MTU_DISCOVER, IP_PMTUDISC_DO = 10, 2

source, destination, path, rounds = sys.argv[1:]
with open(path) as lines:
    datagrams = [bytes.fromhex(line) for line in lines]
sender = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
# The IP ID is then 0, which the ICRC covers.
sender.setsockopt(socket.IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO)
sender.bind((source, 4790))
for number in range(int(rounds)):
    for datagram in datagrams:
        sender.sendto(datagram, (destination, 4791))
    print(f"round {number + 1} is over", flush=True)
