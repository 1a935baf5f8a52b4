//! The life of a NIC: its settings, its threads, its failure and its end.

use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use bnxt_diag::State;
use bnxt_diag::control::Client;
use bnxt_rig::{CHIPS, Net};
use bnxt_sim::Fault;
use pmd::verbs::Access;
use pmd::{Batch, ErrorKind, Event, Ipoib, Nic, NicBuilder};

const PATIENCE: Duration = Duration::from_secs(60);

fn unplugged() -> NicBuilder {
    Nic::builder("sim", "192.0.2.1/24".parse().unwrap())
        .buffers(64)
        .queue_pairs(16)
}

/// Two cores if the machine has two CPUs for us.
fn on_threads() -> Nic {
    let cpus = core_affinity::get_core_ids().unwrap();
    unplugged()
        .cpus(cpus.iter().take(2).map(|cpu| cpu.id))
        .open()
        .unwrap()
}

#[test]
fn a_wrong_setting_is_named_before_any_device_is_touched() {
    let ip = "192.0.2.1/24".parse().unwrap();
    let wrong = [
        ("device", Nic::builder("eth0", ip)),
        ("mtu", unplugged().mtu(100)),
        ("vlan", unplugged().vlan(4095)),
        ("dscp", unplugged().dscp(64)),
        ("priority", unplugged().priority(8)),
        ("pfc", unplugged().pfc(true)),
        (
            "gateway",
            unplugged().gateway("203.0.113.1".parse().unwrap()),
        ),
        ("cpus", unplugged().cpus([0, 0])),
        ("buffers", unplugged().buffers(usize::MAX)),
    ];
    for (setting, builder) in wrong {
        let error = builder.check().unwrap_err();
        assert_eq!(
            (error.kind(), error.setting()),
            (ErrorKind::InvalidInput, Some(setting))
        );
    }
}

#[test]
fn each_core_runs_pinned_on_a_thread_of_its_own() {
    let nic = on_threads();
    let seen = nic
        .run(|core| Ok((core.index(), core_affinity::get_core_ids().unwrap())))
        .unwrap();
    let allowed = core_affinity::get_core_ids().unwrap();
    assert_eq!(seen.len(), nic.core_count());
    for (position, (index, cpus)) in seen.into_iter().enumerate() {
        assert_eq!((index, cpus), (position, vec![allowed[position]]));
    }
    assert_eq!(nic.ports().unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_core_that_fails_or_panics_ends_the_others() {
    let first_core_does = |fail: fn() -> pmd::Result<()>| {
        on_threads().run(|core| {
            while core.index() > 0 && core.running() {
                core.poll()?;
            }
            if core.index() == 0 { fail() } else { Ok(()) }
        })
    };
    assert!(first_core_does(|| "no address".parse::<pmd::Cidr>().map(drop)).is_err());
    assert!(panic::catch_unwind(AssertUnwindSafe(|| first_core_does(|| panic!()))).is_err());
}

#[test]
fn an_applications_own_error_is_not_hidden_by_a_closed_core() {
    let gone = unplugged().open().unwrap();
    let mut orphan = gone.ports().unwrap().remove(0).start().unwrap();
    drop(gone);
    let closed = orphan.poll().unwrap_err();

    let last_core_fails_with = |error: pmd::Error| {
        let nic = on_threads();
        let last = nic.core_count() - 1;
        nic.run::<()>(|core| {
            Err(if core.index() == last {
                &error
            } else {
                &closed
            }
            .clone())
        })
        .unwrap_err()
    };
    let error = last_core_fails_with(pmd::Error::other("the disk is full"));
    assert_eq!(
        (error.kind(), &*error.to_string()),
        (ErrorKind::Other, "the disk is full")
    );
    assert_eq!(
        last_core_fails_with(closed.clone()).kind(),
        ErrorKind::Closed
    );
}

#[test]
fn a_core_and_its_packets_may_outlive_the_nic() {
    let link = Ipoib::new("198.51.100.1/24".parse().unwrap());
    let nic = unplugged().ipoib(link).large_buffers(8).open().unwrap();
    let card = pmd::internal::card(&nic).unwrap();
    let mut core = nic.ports().unwrap().remove(0).start().unwrap();
    let mut packet = core.alloc(4).unwrap();
    packet.extend_from_slice(b"kept").unwrap();
    drop(nic);

    assert!(!core.running());
    assert_eq!(core.poll().unwrap_err().kind(), ErrorKind::Closed);
    drop(core);
    assert_eq!(&packet[..], b"kept");
    assert!(card.violations().is_empty(), "{:?}", card.violations());
}

#[test]
fn a_packet_never_shows_what_its_buffer_held() {
    let nic = unplugged().open().unwrap();
    let core = nic.ports().unwrap().remove(0).start().unwrap();
    let mut secret = core.alloc(6).unwrap();
    secret.extend_from_slice(b"secret").unwrap();
    let buffer = secret.as_ptr();
    drop(secret);

    let mut reused = core.alloc(6).unwrap();
    assert_eq!((reused.as_ptr(), reused.len()), (buffer, 0));
    reused.resize(6).unwrap();
    assert_eq!(&reused[..], [0; 6]);
    assert!(reused.resize(reused.capacity() + 1).is_err());

    let mut batch = Batch::with_capacity(1);
    batch.push(reused).unwrap();
    assert!(batch.push(core.alloc(1).unwrap()).is_err());
}

#[test]
fn a_lost_device_is_an_event_and_can_be_reopened() {
    for chip in CHIPS {
        let mut net = Net::new(chip);
        let builder = net.builder(0);
        let region = net
            .start(0, builder)
            .core()
            .register(64, Access::NONE)
            .unwrap();
        assert_eq!(
            net[0].nic.reopen().unwrap_err().kind(),
            ErrorKind::InvalidInput
        );

        net[0].card.inject(Fault::FirmwareReset);
        assert!(net.run_until(PATIENCE, |net| net[0].poll_error.is_some()));
        let host = &mut net[0];
        assert_eq!(
            host.poll_error.as_ref().unwrap().kind(),
            ErrorKind::DeviceLost
        );
        let mut events = std::iter::from_fn(|| host.nic.event());
        assert!(events.any(|event| matches!(event, Event::DeviceLost { .. })));
        assert_eq!(host.hub.status().state, State::Failed);

        host.reopen().unwrap();
        assert!(net.run_until(PATIENCE, |net| net[0].hub.status().state == State::Up));
        drop(region);
    }
}

#[test]
fn a_removed_card_cannot_be_reopened_but_closes() {
    let mut net = Net::new(CHIPS[1]);
    let builder = net.builder(0);
    net.start(0, builder).card.inject(Fault::Removal);
    assert!(net.run_until(PATIENCE, |net| net[0].poll_error.is_some()));
    let error = net[0].reopen().unwrap_err();
    assert_eq!(net[0].hub.status().reason, Some(error.to_string()));
    net.stop(0);
}

#[test]
fn one_call_serves_the_control_socket_and_keeps_a_second_instance_out() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("control");
    let nic = unplugged().control_socket_at(&path).open().unwrap();
    assert_eq!(
        Client::connect(&path).unwrap().status().unwrap().ip,
        "192.0.2.1/24"
    );

    let error = unplugged().control_socket_at(&path).open().unwrap_err();
    assert!(
        error.to_string().contains(&std::process::id().to_string()),
        "{error}"
    );
    nic.close().unwrap();
    assert!(!path.exists());
}
