//! Values that the card cannot take.

use bnxt_driver::{
    Config, DatagramPort, Error, MrSpec, QpKind, QpSpec, Receive, ReceiveSettings, RingSpec,
    SendSettings, WorkQueueSpec,
};

use crate::bench::{ALL_ACCESS, Endpoint, Host, SEND_SETTINGS, on_both_chips, receive_settings};

#[track_caller]
fn assert_names<T>(
    result: Result<T, Error>,
    field: &str,
    value: impl Into<u64>,
    limit: impl Into<u64>,
) {
    let message = result.err().expect("an error").to_string();
    let expected = format!(
        "{field} is {}, above the limit of {}",
        value.into(),
        limit.into()
    );
    assert!(message.contains(&expected), "{message}");
}

#[test]
fn settings_name_the_field_the_value_and_the_limit() {
    on_both_chips(|bench| {
        let open = |config| bench.try_open(0, config);
        assert_names(
            open(Config {
                mtu: 9600,
                ..Config::default()
            }),
            "the MTU",
            9600u32,
            9500u32,
        );
        assert_names(
            open(Config {
                vlan: Some(4095),
                ..Config::default()
            }),
            "the VLAN",
            4095u32,
            4094u32,
        );
        assert_names(
            open(Config {
                dscp: Some(64),
                ..Config::default()
            }),
            "the DSCP",
            64u32,
            63u32,
        );
        let error = open(Config {
            max_qps: 60_000,
            ..Config::default()
        })
        .unwrap_err();
        assert!(
            matches!(
                error,
                Error::TooLarge {
                    field: "the number of QPs",
                    value: 60_000,
                    ..
                }
            ),
            "{error}"
        );
        let error = open(Config {
            mtu: 300,
            ..Config::default()
        })
        .unwrap_err();
        assert!(
            error
                .to_string()
                .contains("the MTU is 300, below the limit of 352"),
            "{error}"
        );
    });
}

#[test]
fn objects_name_the_field_the_value_and_the_limit() {
    on_both_chips(|bench| {
        let [mut host, peer] = bench.hosts();
        let end = Endpoint::new(&mut host, ALL_ACCESS, 4, 16);
        let (spec, settings) = (end.spec, receive_settings(host.route_to(&peer), end.qpn));
        let (limits, pd, device) = (*host.device.limits(), host.pd, &mut host.device);
        let commands = bench.cards[0].counters().commands;

        assert_names(
            device.create_qp(&QpSpec {
                inline: 300,
                ..spec
            }),
            "the inline size",
            300u32,
            limits.inline,
        );
        let receive = Receive::Own(WorkQueueSpec {
            size: 1 << 17,
            ..spec.send
        });
        assert_names(
            device.create_qp(&QpSpec { receive, ..spec }),
            "the receive queue",
            1u32 << 17,
            limits.receive_depth + 1,
        );
        let ring = RingSpec {
            ring: spec.send.ring,
            entries: 1 << 22,
        };
        assert_names(
            device.create_cq(ring, 0),
            "the size of the CQ",
            ring.entries,
            limits.cq_depth,
        );
        assert_names(
            device.create_srq(pd, ring, 0),
            "the size of the SRQ",
            ring.entries,
            limits.srq_depth + 1,
        );
        let region = MrSpec {
            pd,
            iova: 1 << 32,
            len: limits.mr_size + 1,
            address: 4096,
            access: ALL_ACCESS,
        };
        assert_names(
            device.register_mr(&region),
            "the size of the region",
            region.len,
            limits.mr_size,
        );
        assert_names(
            device.connect_qp(
                end.qpn,
                &ReceiveSettings {
                    mtu: 2048,
                    ..settings
                },
                &SEND_SETTINGS,
            ),
            "the path MTU",
            2048u32,
            1024u32,
        );
        let deep = SendSettings {
            read_depth: 200,
            ..SEND_SETTINGS
        };
        assert_names(
            device.connect_qp(end.qpn, &settings, &deep),
            "the read depth",
            deep.read_depth,
            limits.read_depth_out,
        );
        assert_eq!(bench.cards[0].counters().commands, commands);
    });
}

#[test]
fn every_configured_qp_can_be_created_and_no_more() {
    on_both_chips(|bench| {
        let device = bench.open_with(
            0,
            Config {
                max_qps: 20,
                ..Config::default()
            },
        );
        let Host { mut device, pd, .. } = Host::new(device, "192.0.2.1");
        let mut open = |kind| DatagramPort::open(&mut device, pd, kind, 1, 8);
        let datagram = QpKind::Datagram { qkey: 1 };
        let mut ports: Vec<_> = (0..20).map(|_| open(datagram).unwrap()).collect();
        open(QpKind::Gsi).unwrap();
        assert!(
            open(datagram)
                .unwrap_err()
                .to_string()
                .contains("all 20 QPs are in use")
        );
        assert!(matches!(
            open(QpKind::Gsi),
            Err(Error::Exhausted { limit: 1, .. })
        ));

        // Destroying gives back both the place and the memory.
        let mapped = device.dma().mapped();
        for _ in 0..200 {
            ports.pop().unwrap().close(&mut device).unwrap();
            ports.push(DatagramPort::open(&mut device, pd, datagram, 1, 8).unwrap());
        }
        assert_eq!(device.dma().mapped(), mapped);
    });
}
