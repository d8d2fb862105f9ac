//! `softverbs decode`, on captures as other tools save them.

use std::fs;
use std::path::{Path, PathBuf};

use softverbs_tests::driver::{self, Session};
use softverbs_tests::{Finished, Host, Layout, NETDEV, Testbed, optional_input, repository};

fn rxe_capture(host: &Host, name: &str) -> PathBuf {
    host.install(repository().join("wire/tests/data/rxe").join(name))
}

fn decode(host: &Host, file: impl AsRef<Path>) -> Finished {
    host.softverbs("decode").arg(file.as_ref()).finish()
}

/// The lines of a successful run, without their frame numbers and times.
fn packets(decoded: &Finished) -> Vec<&str> {
    assert!(decoded.status.success(), "{}", decoded.title);
    decoded.stdout.lines().map(|line| line.splitn(3, ' ').last().unwrap()).collect()
}

fn decode_rewritten(host: &Host, how: &str, file: &Path) -> Finished {
    let script = host.install(repository().join("tests/python/rewrite_capture.py"));
    host.plain("").arg(script).arg(how).arg(file).arg("rewritten.pcap").succeed();
    decode(host, "rewritten.pcap")
}

/// Every line says what tshark says about the same frame.
fn assert_agrees_with_tshark(folder: &Path) {
    let host = Testbed::new(Layout::Ring).client;
    let files = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files = files.filter(|file| file.extension() == Some("pcap".as_ref())).map(|file| host.install(file));
    host.plain("mergecap -a -w all.pcapng").args(files).succeed();

    // One NIC uses its QPN as the source port, and that can be TFTP's.
    let fields = "--disable-protocol tftp -e frame.number -e infiniband.bth.destqp -e infiniband.bth.psn";
    let dissected = host.plain(&format!("tshark -n -r all.pcapng -Y infiniband -T fields {fields}")).succeed().stdout;
    let decoded = decode(&host, "all.pcapng");
    assert!(packets(&decoded).len() > 100);
    assert_eq!(decoded.stdout.lines().count(), dissected.lines().count());
    for (ours, theirs) in decoded.stdout.lines().zip(dissected.lines()) {
        let [frame, qpn, psn] = theirs.split('\t').collect::<Vec<_>>()[..] else { panic!("{theirs}") };
        let numbers = format!(" qp={qpn} psn={:#08x}", psn.parse::<u32>().unwrap());
        assert!(ours.starts_with(&format!("{frame} ")) && ours.contains(&numbers), "{ours} is not {theirs}");
        assert!(ours.ends_with(", ICRC ok"), "{ours}");
    }
}

#[test]
fn packets_from_rxe() {
    assert_agrees_with_tshark(&repository().join("wire/tests/data/rxe"));
}

#[test]
fn packets_from_real_nics() {
    if let Some(captures) = optional_input("SOFTVERBS_CAPTURES", "packets from real NICs") {
        assert_agrees_with_tshark(&captures.join("nic"));
    }
}

#[test]
fn lines_say_what_a_packet_means() {
    let host = Testbed::new(Layout::Ring).client;
    for (file, expected) in [
        ("rc-nak-access.pcap", &["RC_WRITE_ONLY", " rkey=0x", "RC_ACK", "NAK=remote-access"][..]),
        ("rc-rnr.pcap", &["RNR-NAK wait=", "payload="]),
        ("rc-atomic.pcap", &["RC_FETCH_ADD", "RC_COMPARE_SWAP", " original=0x"]),
        ("cm-rping-v6.pcap", &["fd77::", "CM REQ port=7174", "CM REP", "CM RTU", "CM DREQ", "CM DREP"]),
        ("cm-reject-no-listener.pcap", &["CM REJ (nothing listens on that port)"]),
        ("cm-sidr-udaddy.pcap", &["CM SIDR_REQ", "CM SIDR_REP", "qkey=0x01234567"]),
    ] {
        let decoded = decode(&host, rxe_capture(&host, file)).stdout;
        for words in expected {
            assert!(decoded.contains(words), "no `{words}` in {file}");
        }
    }
}

#[test]
fn every_link_type_gives_the_same_lines() {
    let host = Testbed::new(Layout::Ring).client;
    let files = ["rc-write.pcap", "ud-v6.pcap"].map(|name| rxe_capture(&host, name));
    host.plain("mergecap -a -F nsecpcap -w both.pcap").args(files).succeed();
    let plain = decode(&host, "both.pcap");
    assert!(packets(&plain).len() > 4);
    for how in ["vlan", "cooked", "cooked2", "raw", "fcs", "mixed"] {
        assert_eq!(packets(&decode_rewritten(&host, how, "both.pcap".as_ref())), packets(&plain), "{how}");
    }
    assert_eq!(host.plain("sh -c").arg("cat both.pcap | softverbs decode -").succeed().stdout, plain.stdout);
}

#[test]
fn a_bad_icrc_is_named_and_fails_the_run() {
    let host = Testbed::new(Layout::Ring).client;
    for (how, verdict) in [("corrupt", "ICRC BAD"), ("other-id", "ICRC BAD: it fits IP ID")] {
        let decoded = decode_rewritten(&host, how, &rxe_capture(&host, "rc-write.pcap"));
        let bad: Vec<_> = decoded.stdout.lines().filter(|line| !line.ends_with("ICRC ok")).collect();
        assert!(bad.len() == 1 && bad[0].starts_with("2 ") && bad[0].contains(verdict), "{bad:?}");
        assert!(decoded.stdout.lines().count() > 2, "it stopped at the bad packet");
        assert!(!decoded.status.success() && decoded.stderr.contains("bad ICRC in 1 of"));
    }
}

#[test]
fn a_truncated_packet_is_not_corrupt() {
    let host = Testbed::new(Layout::Ring).client;
    host.plain("editcap -s 96").arg(rxe_capture(&host, "rc-write.pcap")).arg("cut.pcapng").succeed();
    let decoded = decode(&host, "cut.pcapng");
    let lines = packets(&decoded);
    assert!(lines.iter().any(|line| line.contains("RC_WRITE_FIRST") && line.contains("truncated to 54 of 1056 bytes")));
    assert!(lines.iter().any(|line| line.contains("RC_ACK") && line.ends_with("ICRC ok")));
}

#[test]
fn an_unsplit_train_is_not_corrupt() {
    let bed = Testbed::new(Layout::Veth);
    let filter = "udp port 4791 and greater 5000";
    let mut tcpdump =
        bed.client.admin(&format!("tcpdump -Z root --immediate-mode -i {NETDEV} -c 1 -w train.pcap {filter}")).spawn();
    tcpdump.await_output("listening on");
    Session::new(&bed).run(&driver::cases("mtu=1024", &["send"], &["size=40000"]));
    tcpdump.succeed();

    let decoded = decode(&bed.client, "train.pcap");
    let lines = packets(&decoded);
    assert!(lines.len() > 4);
    for (index, line) in lines.iter().enumerate() {
        assert!(
            line.ends_with(&format!("ICRC ok ({} of {} in an unsplit GSO train)", index + 1, lines.len())),
            "{line}"
        );
    }
}

#[test]
fn an_unreadable_file_gets_its_reason() {
    let host = Testbed::new(Layout::Ring).client;
    let capture = rxe_capture(&host, "rc-write.pcap");
    let whole = fs::read(&capture).unwrap();
    for (name, bytes) in [("empty", &[][..]), ("text", &[b'x'; 100]), ("cut", &whole[..whole.len() - 3])] {
        fs::write(host.home().join(name), bytes).unwrap();
    }
    for (decoded, reason) in [
        (decode(&host, "missing"), "No such file"),
        (decode(&host, "empty"), "not a pcap or pcapng file"),
        (decode(&host, "text"), "not a pcap or pcapng file"),
        (decode(&host, "cut"), "truncated in the middle of a frame"),
        (decode_rewritten(&host, "bluetooth", &capture), "its link type is"),
    ] {
        assert!(!decoded.status.success() && decoded.stderr.contains(reason), "{reason}");
    }
    assert!(decode(&host, "cut").stdout.contains("RC_WRITE_FIRST"), "the frames before the cut count");
}
