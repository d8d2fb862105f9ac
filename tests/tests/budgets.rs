//! What the device may cost in allocations, wake-ups, memory and a peer's socket buffer. Nothing here is timed.

use softverbs_tests::workload::{self, figure};
use softverbs_tests::{CProgram, Finished, Layout, Program, Testbed, on_every_layout};

/// Both perftest and the workload meet on this TCP port.
const PORT: u16 = 18515;

on_every_layout!(packets_cause_no_allocation, an_idle_device_wakes_no_thread_and_stays_under_16_mib);

fn testbed(layout: Layout) -> Testbed {
    let bed = Testbed::new(layout);
    bed.server.compile(&workload::program(None));
    bed
}

/// Returns the client and the server.
fn pair(bed: &Testbed, command: &str, change: impl Fn(Program) -> Program) -> [Finished; 2] {
    let ends = bed.pair(PORT, |host| change(host.run(command)));
    bed.assert_link_used(&ends[0]);
    ends
}

fn packets_cause_no_allocation(layout: Layout) {
    /// Once round the queues, whose entries may each allocate on first use.
    const FEW: u32 = 600;
    const MANY: u32 = 2000;
    /// How far queues fill, and how set-up goes, depends on timing.
    const SLACK: f64 = 200.0;

    let bed = testbed(layout);
    let counter = bed.server.compile(&CProgram::new("tests/c/count_allocations.c").flag("-shared").flag("-fPIC"));
    let allocations = |words: &str, count: u32| {
        let command = format!("workload {words} count={count} seconds=3600");
        let ends = pair(&bed, &command, |program| program.env("LD_PRELOAD", &counter));
        ends.map(|end| figure(&end.stdout, "plugin-heap") + figure(&end.stdout, "libc-heap"))
    };
    let plugin_heap = |qps: u32| {
        let program = bed.server.run(&format!("workload qp-memory count={qps}")).env("LD_PRELOAD", &counter);
        figure(&program.succeed().stdout, "plugin-heap")
    };
    assert!(plugin_heap(101) >= plugin_heap(1) + 100.0, "the count no longer sees the plugin's heap");

    for words in [
        "stream op=send size=9000 sges=3",
        "stream op=write size=64 inline=1 verbs=extended",
        "stream op=read size=9000",
        "stream op=fetch-add",
        "stream op=send qp=uc size=64",
        "stream op=send qp=ud size=64",
        "latency op=send verbs=extended",
        "latency op=send-inv",
    ] {
        for (few, many) in allocations(words, FEW).into_iter().zip(allocations(words, MANY)) {
            assert!(many <= few + SLACK, "{words}: {few} allocations became {many}");
        }
    }
}

fn an_idle_device_wakes_no_thread_and_stays_under_16_mib(layout: Layout) {
    let [client, _] = pair(&testbed(layout), "workload idle size=4096 seconds=1.2", |program| program);
    assert_eq!(figure(&client.stdout, "wakes"), 0.0);
    assert!(figure(&client.stdout, "resident-mib") < 16.0);
}

#[test]
fn an_idle_qp_takes_under_4_kib() {
    let output = testbed(Layout::Ring).server.run("workload qp-memory count=3000").succeed().stdout;
    assert!((0.1..4.0).contains(&figure(&output, "kib")), "{output}");
}

#[test]
fn sixty_four_processes_talk_all_to_all_in_under_1_gib_of_rings() {
    let output = testbed(Layout::Ring).server.run("workload mesh count=64").succeed().stdout;
    assert!((64.0..1024.0).contains(&figure(&output, "mib")), "{output}");
}

/// Streams that would each fill the buffer many times over, if nothing held them back.
fn assert_no_overrun(bed: &Testbed) {
    bed.server.compile(&workload::default_buffer());
    for arguments in ["write_bw -n 300", "send_bw -n 100 -m 1024", "read_bw -n 300", "write_bw -n 30 -q 16 -b"] {
        // No ACK timeout, and so no probes: those go beyond the window whenever a busy machine stalls the receiver.
        pair(bed, &format!("default_buffer ib_{arguments} -F -N -u 0"), |program| program);
        for host in [&bed.server, &bed.client] {
            let statistics = host.plain("nstat --ignore --zeros --noupdate UdpRcvbufErrors").succeed().stdout;
            let dropped = statistics.split_whitespace().skip_while(|word| *word != "UdpRcvbufErrors").nth(1);
            assert_eq!(dropped, Some("0"), "ib_{arguments}");
        }
    }

    let mut server = bed.server.run("default_buffer ibv_rc_pingpong -g 0").spawn();
    server.await_tcp_port(PORT);
    let sockets = bed.server.plain("ss --udp --all --memory sport 4791").succeed().stdout;
    let sizes: Vec<_> = sockets.split(',').filter_map(|field| field.strip_prefix("rb")?.parse::<u32>().ok()).collect();
    assert_eq!(sizes.iter().max(), Some(&212_992));
}

#[test]
fn rc_trains_do_not_overrun_linuxs_default_receive_buffer() {
    assert_no_overrun(&Testbed::new(Layout::Veth));
}

#[test]
fn separate_rc_packets_do_not_overrun_linuxs_default_receive_buffer() {
    let bed = Testbed::new(Layout::Veth);
    bed.server.disable_offloads();
    bed.client.disable_offloads();
    assert_no_overrun(&bed);
}
