#!/usr/bin/python3
"""rewrite_capture.py HOW INPUT OUTPUT: saves an Ethernet capture as another tool or place would have recorded it."""

import sys

from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.l2 import ARP, CookedLinux, CookedLinuxV2, Dot1AD, Dot1Q, Ether
from scapy.packet import Raw
from scapy.utils import RawPcapReader, RawPcapWriter

ETHERNET, RAW_IP, COOKED, COOKED_2, BLUETOOTH = 1, 101, 113, 276, 187
UDP_PAYLOAD_AT = 14 + 20 + 8

how, source, destination = sys.argv[1:]
frames = [frame for frame, _ in RawPcapReader(source)]
addresses = {"src": "02:00:00:00:00:01", "dst": "02:00:00:00:00:02"}


def behind(header):
    """The frames with `header(ethertype)` in place of Ethernet's."""
    return [bytes(header(int.from_bytes(frame[12:14], "big"))) + frame[14:] for frame in frames]


def flip(offset):
    """The frames with one bit of the second one changed."""
    changed = bytearray(frames[1])
    changed[offset] ^= 1
    return [frames[0], bytes(changed), *frames[2:]]


def other_traffic():
    ip = Ether(**addresses) / IP(src="10.77.0.1", dst="10.77.0.2")
    arp = Ether(**addresses) / ARP(hwsrc=addresses["src"], psrc="10.77.0.1", pdst="10.77.0.2")
    return [bytes(frame) for frame in (arp, ip / TCP(dport=4791), ip / UDP(sport=4791, dport=9) / Raw(b"x" * 40))]


link, frames = {
    "vlan": lambda: (ETHERNET, behind(lambda kind: Ether(**addresses) / Dot1AD() / Dot1Q(type=kind))),
    "cooked": lambda: (COOKED, behind(lambda kind: CookedLinux(proto=kind))),
    "cooked2": lambda: (COOKED_2, behind(lambda kind: CookedLinuxV2(proto=kind))),
    "raw": lambda: (RAW_IP, behind(lambda kind: b"")),
    "fcs": lambda: (ETHERNET, [frame + b"\x01\x02\x03\x04" for frame in frames]),
    "mixed": lambda: (ETHERNET, other_traffic() + frames + [b"short"]),
    "bluetooth": lambda: (BLUETOOTH, frames),
    "corrupt": lambda: (ETHERNET, flip(UDP_PAYLOAD_AT + 11)),
    "other-id": lambda: (ETHERNET, flip(14 + 5)),
}[how]()
with RawPcapWriter(destination, linktype=link) as writer:
    writer.write_header(None)
    for frame in frames:
        writer.write_packet(frame, sec=0, usec=0)
