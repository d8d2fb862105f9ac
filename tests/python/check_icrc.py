#!/usr/bin/python3
"""check_icrc.py CAPTURE: checks every frame's ICRC without any of our code, and prints how many there were."""

import struct
import sys
import zlib

from scapy.contrib.roce import BTH
from scapy.layers.inet import IP
from scapy.layers.inet6 import IPv6
from scapy.utils import PcapReader


def expected_icrc(frame):
    if IP in frame:
        return frame[BTH].compute_icrc(None)
    # scapy's own check knows only IPv4. These are the fields that may change on the way.
    masked = IPv6(bytes(frame[IPv6]))
    masked.tc, masked.fl, masked.hlim, masked.payload.chksum = 0xFF, 0xFFFFF, 0xFF, 0xFFFF
    covered = bytearray(b"\xff" * 8 + bytes(masked)[:48] + frame.original[14 + 48:-4])
    covered[8 + 48 + 4] = 0xFF
    return struct.pack("<I", zlib.crc32(covered))


count = 0
for count, frame in enumerate(PcapReader(sys.argv[1]), 1):
    if expected_icrc(frame) != frame.original[-4:]:
        sys.exit(f"frame {count} has a bad ICRC")
print(count)
