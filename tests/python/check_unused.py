#!/usr/bin/python3
"""check_unused.py CAPTURE: checks, without any of our code, that padding and reserved fields are zero.

The programs must have given rdma_cm no private data. Prints the names of the fields that it has checked.
"""

import sys

from scapy.layers.inet import UDP
from scapy.utils import PcapReader

BTH, DETH, MAD, ICRC = 12, 8, 24, 4
WITH_AETH = {0x0D, 0x0F, 0x10, 0x11, 0x12}
DATAGRAMS = {0x64, 0x65}
FETCH_ADD = 0x14
CM_MESSAGES = {
    0x10: ("REQ", [(4, 8), (24, 28), (96, 140), (176, 232)]),
    0x11: ("MRA", [(10, 232)]),
    0x12: ("REJ", [(12, 232)]),
    0x13: ("REP", [(36, 232)]),
    0x14: ("RTU", [(8, 232)]),
    0x15: ("DREQ", [(11, 232)]),
    0x16: ("DREP", [(8, 232)]),
}


def unused_fields(packet):
    opcode, padding, body = packet[0], packet[1] >> 4 & 3, packet[BTH:-ICRC]
    yield "BTH", bytes([packet[4] & 0x3F, packet[8] & 0x7F])
    if padding:
        yield f"padding{padding}", body[-padding:]
    if opcode in WITH_AETH:
        yield "AETH", bytes([body[0] & 0x80])
    if opcode == FETCH_ADD:
        yield "compare", body[20:28]
    if opcode in DATAGRAMS:
        yield "DETH", body[4:5]
    if opcode in DATAGRAMS and packet[5:8] == b"\0\0\1":
        header, message = body[DETH:DETH + MAD], body[DETH + MAD:]
        yield "MAD", header[4:8] + header[18:24]
        name, ranges = CM_MESSAGES[int.from_bytes(header[16:18], "big")]
        yield name, b"".join(message[start:end] for start, end in ranges)


checked = set()
for number, frame in enumerate(PcapReader(sys.argv[1]), 1):
    for field, value in unused_fields(bytes(frame[UDP])[8:]):
        if any(value):
            sys.exit(f"frame {number} has {value.hex()} in the unused part of its {field}")
        checked.add(field)
print(*sorted(checked))
