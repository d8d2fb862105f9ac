#!/usr/bin/python3
"""Sends a message between two reliable QPs with pyverbs (Debian's python3-pyverbs).

    softverbs run -- /usr/bin/python3 pyverbs_send.py
"""

from pyverbs import enums
from pyverbs.addr import AHAttr, GlobalRoute
from pyverbs.cq import CQ
from pyverbs.device import Context, get_device_list
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, RecvWR, SendWR

PORT = 1
GID_INDEX = 0
MESSAGE = "Hello from Python"


def connect(context: Context, qp: QP, peer: QP) -> None:
    # RoCE addresses are always global.
    route = GlobalRoute(dgid=context.query_gid(PORT, GID_INDEX), sgid_index=GID_INDEX)
    attr = QPAttr(port_num=PORT)
    attr.ah_attr = AHAttr(port_num=PORT, is_global=1, gr=route)
    attr.dest_qp_num = peer.qp_num
    attr.path_mtu = enums.IBV_MTU_1024
    attr.timeout = 14  # 67 ms
    attr.retry_cnt = 7
    qp.to_rts(attr)


def await_completions(cq: CQ, count: int) -> None:
    while count:
        found, completions = cq.poll(count)
        count -= found
        for completion in completions:
            if completion.status != enums.IBV_WC_SUCCESS:
                raise SystemExit(f"a request failed:\n{completion}")


def main() -> None:
    devices = get_device_list()
    if not devices:
        raise SystemExit("there is no RDMA device")
    with Context(name=devices[0].name.decode()) as context:
        pd, cq = PD(context), CQ(context, 2)
        init = QPInitAttr(qp_type=enums.IBV_QPT_RC, scq=cq, rcq=cq, cap=QPCap())
        sender, receiver = QP(pd, init), QP(pd, init)
        connect(context, sender, receiver)
        connect(context, receiver, sender)

        size = len(MESSAGE)
        source, destination = MR(pd, size, 0), MR(pd, size, enums.IBV_ACCESS_LOCAL_WRITE)
        source.write(MESSAGE, size)
        receiver.post_recv(RecvWR(num_sge=1, sg=[SGE(destination.buf, size, destination.lkey)]))
        sender.post_send(SendWR(num_sge=1, sg=[SGE(source.buf, size, source.lkey)]))
        await_completions(cq, 2)
        print(f'received "{destination.read(size, 0).decode()}"')


if __name__ == "__main__":
    main()
