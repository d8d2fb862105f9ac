//! Well-formed nonsense, in every state.

use fastrand::Rng;
use softverbs_transport::qp::*;
use softverbs_wire::*;

use crate::node::*;

fn nonsense(rng: &mut Rng, near: [Psn; 2]) -> (Header, Vec<u8>) {
    let opcode = std::iter::repeat_with(|| rng.u8(..0x82)).find_map(Opcode::from_code).unwrap();
    let mut number =
        |usual: &[u64]| if rng.u8(..8) == 0 { rng.u64(..) >> rng.u8(..64) } else { *rng.choice(usual).unwrap() };
    let psn = near[usize::from(!opcode.operation().is_response())] + number(&[0, 0, 0, 1, 2, u64::MAX]) as u32;
    let mut header = Header::new(opcode, attributes().destination, psn);
    let (address, rkey) = (number(&[0, 8, 65_530, u64::MAX]), number(&[KEY.into()]) as u32);
    header.reth = Reth { address, rkey, len: number(&[0, 8, 256, 512, 1 << 31]) as u32 };
    header.atomic = AtomicEth { address, rkey, ..AtomicEth::default() };
    header.deth.qkey = QKEY;
    header.aeth.syndrome = Syndrome::from_byte(number(&[0, 0, 0, 0x21, 0x60]) as u8).unwrap_or_default();
    let len = if opcode.parts().contains(Parts::PAYLOAD) { number(&[0, 8, 256, 256]) % 4097 } else { 0 };
    (header, vec![7; len as usize])
}

#[test]
fn no_packet_panics_a_qp_or_loses_a_request() {
    crate::seeds::for_each(4000, |rng| {
        let service = rng.choice([Service::Rc, Service::Rc, Service::Uc, Service::Ud]).unwrap();
        let mut node = Node::new(service, attributes());
        node.limit = rng.bool().then_some(4);
        let (mut sends, mut receives) = (0, 0);
        for _ in 0..100 {
            match rng.u8(..10) {
                0 => {
                    let atomic = Work::Atomic { at: remote(0), operation: Atomic::FetchAdd(1) };
                    let work = rng
                        .choice([SEND, Work::Read { from: remote(0) }, atomic, Work::Invalidate { rkey: 1 }])
                        .unwrap();
                    let list =
                        [Sge { key: KEY + u32::from(rng.u8(..20) == 0), ..sge(0, rng.choice([8, 256, 512]).unwrap()) }];
                    sends += u32::from(node.post_with(work, SendFlags::SIGNALED, &list, QKEY).is_ok());
                }
                1 => {
                    node.post_receive(0, &[sge(0, 1024)]);
                    receives += 1;
                }
                2 => drop(node.output_at_most(rng.usize(..8))),
                3 => node.now = node.tick(LinkState::Lossy).unwrap_or(node.now),
                4 if rng.u8(..8) == 0 => {
                    let state = rng.choice([State::Sqd, State::Rts]).unwrap();
                    let _ = node.modify(Mask::STATE, Attributes { state, ..attributes() });
                }
                _ => {
                    let Attributes { send_psn, receive_psn, .. } = node.qp.attributes();
                    let (header, payload) = nonsense(rng, [send_psn - node.qp.in_flight(), receive_psn]);
                    let _ = node.input_from(&attributes().address.envelope, &Packet { header, payload: &payload });
                }
            }
        }
        node.modify(Mask::STATE, Attributes { state: State::Error, ..attributes() }).unwrap();
        let count =
            |of_receives| node.device.completions.iter().filter(|done| done.kind.is_receive() == of_receives).count();
        assert_eq!((count(false), count(true)), (sends as usize, receives));
    });
}
