#!/usr/bin/python3
"""send_datagrams.py SOURCE DESTINATION QPN KIND...: sends hand-built UD packets, each with its kind as the payload."""

import socket
import struct
import sys

from scapy.contrib.roce import BTH
from scapy.layers.inet import IP, UDP

IP_MTU_DISCOVER, IP_PMTUDISC_DO = 10, 2
UD_SEND = 0x64
QKEY = 0x11223344

source, destination, qpn, *kinds = sys.argv[1:]
qpn = int(qpn)
sender = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
# With this, an unconnected socket sends "don't fragment" and ID 0, which the ICRC covers.
sender.setsockopt(socket.IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO)
sender.bind((source, 0))


def build(kind, qkey=QKEY, body=None, **fields):
    pad = -len(kind) % 4
    if body is None:
        body = struct.pack("!II", qkey, 77) + kind.encode() + bytes(pad)
    bth = BTH(**{"opcode": UD_SEND, "dqpn": qpn, "pkey": 0xFFFF, "padcount": pad, **fields})
    udp = UDP(sport=sender.getsockname()[1], dport=4791)
    return bytes(IP(src=source, dst=destination, id=0, flags="DF") / udp / bth / body)[28:]


def flip_last_payload_bit(packet):
    return packet[:-5] + bytes([packet[-5] ^ 1]) + packet[-4:]


BUILDERS = {
    "good": build,
    "limited-member": lambda kind: build(kind, pkey=0x7FFF),
    "wrong-qpn": lambda kind: build(kind, dqpn=qpn ^ 1),
    "nobodys-qpn": lambda kind: build(kind, dqpn=qpn ^ 0x400000),
    "wrong-qkey": lambda kind: build(kind, qkey=QKEY + 1),
    "wrong-pkey": lambda kind: build(kind, pkey=0x8001),
    "wrong-version": lambda kind: build(kind, version=1),
    "cut-header": lambda kind: build(kind, body=struct.pack("!I", QKEY), padcount=0),
    "odd-length": lambda kind: build(kind, body=struct.pack("!II", QKEY, 77) + b"x", padcount=0),
    "corrupt": lambda kind: flip_last_payload_bit(build(kind)),
}
for kind in kinds:
    sender.sendto(BUILDERS[kind](kind), (destination, 4791))
