//! Armed queues, interrupts, and sleeping until either has something.

use std::os::fd::AsFd;
use std::thread;
use std::time::{Duration, Instant};

use bnxt_driver::queues::{Operation, Remote, Sge, SharedReceiveRing};
use bnxt_driver::{Arm, Chip, Clock, Config, Device, Event, EventFd};
use bnxt_hsi::cqe::STATUS_OK;
use bnxt_sim::{Card, Fault};

use crate::bench::{ALL_ACCESS, Bench, Endpoint, Host, on_both_chips};

const SETTLING: Duration = Duration::from_millis(10);
const NOTHING: Sge = Sge {
    address: 0,
    len: 0,
    key: 0,
};

/// A write of no bytes needs no memory at either end.
fn complete_one(bench: &mut Bench, end: &mut Endpoint) {
    let write = Operation::Write(Remote { address: 0, key: 0 });
    assert_eq!(end.perform(bench, write, NOTHING), STATUS_OK);
}

fn events(bench: &mut Bench, device: &mut Device) -> Vec<Event> {
    bench.run_for(SETTLING);
    std::iter::from_fn(|| device.poll_event()).collect()
}

fn was_interrupted(device: &Device) -> bool {
    device.interrupts().iter().any(EventFd::clear)
}

fn broadcast() -> [u8; 60] {
    let mut frame = [2; 60];
    frame[..6].fill(0xff);
    frame
}

#[test]
fn a_cq_interrupts_once_for_each_arming() {
    on_both_chips(|bench| {
        let mut hosts = bench.hosts();
        let [mut end, _peer] = Endpoint::pair(&mut hosts, ALL_ACCESS, 4, 16);
        let device = &mut hosts[0].device;
        let mut arming = device.arming(end.cq).unwrap();
        // Enough for the toggle and the CQ to wrap.
        for _ in 0..150 {
            end.arm(&mut arming, Arm::All);
            assert_eq!(events(bench, device), []);
            assert!(device.prepare_sleep().is_some() && !was_interrupted(device));
            complete_one(bench, &mut end);
            assert!(was_interrupted(device) && device.prepare_sleep().is_none());
            assert_eq!(events(bench, device), [Event::CqNotified(end.cq)]);
            complete_one(bench, &mut end);
            assert_eq!(events(bench, device), []);
        }
    });
}

#[test]
fn arming_again_rings_no_doorbell_and_solicited_arming_waits_for_a_failure() {
    on_both_chips(|bench| {
        let mut hosts = bench.hosts();
        let [mut end, _peer] = Endpoint::pair(&mut hosts, ALL_ACCESS, 4, 16);
        let device = &mut hosts[0].device;
        let mut arming = device.arming(end.cq).unwrap();
        bench.run_for(SETTLING);
        let before = bench.cards[0].counters();
        (0..5).for_each(|_| end.arm(&mut arming, Arm::Solicited));
        bench.run_for(SETTLING);
        let after = bench.cards[0].counters();
        assert_eq!(after.doorbells, before.doorbells + 1);
        assert_eq!(after.roce_doorbells, before.roce_doorbells + 1);

        complete_one(bench, &mut end);
        assert_eq!(events(bench, device), []);
        let unregistered = Sge { len: 8, ..NOTHING };
        let write = Operation::Write(Remote { address: 0, key: 0 });
        assert_ne!(end.perform(bench, write, unregistered), STATUS_OK);
        assert!(events(bench, device).contains(&Event::CqNotified(end.cq)));
    });
}

#[test]
fn a_channel_is_signalled_by_its_own_vector_or_else_by_the_poll_for_events() {
    for (chip, channels) in [(Chip::P5, 0), (Chip::P5, 1), (Chip::P7, 0), (Chip::P7, 999)] {
        let bench = &mut Bench::new(chip);
        let mut hosts = [0, 1].map(|card| {
            let config = Config {
                channels,
                ..Config::default()
            };
            Host::new(
                bench.open_with(card, config),
                &format!("192.0.2.{}", card + 1),
            )
        });
        let channel = hosts[0].device.create_channel().unwrap();
        assert_eq!(channel.has_own_vector(), channels > 0);
        hosts[0].channel = Some(channel.clone());
        let [mut end, _peer] = Endpoint::pair(&mut hosts, ALL_ACCESS, 4, 16);
        let device = &mut hosts[0].device;
        let mut arming = device.arming(end.cq).unwrap();
        // Enough for the channel's NQ to wrap twice.
        for _ in 0..600 {
            channel.acknowledge();
            end.arm(&mut arming, Arm::All);
            assert!(!channel.event_fd().clear());
            complete_one(bench, &mut end);
            if !channel.has_own_vector() {
                assert_eq!(device.poll_event(), None);
            }
            assert!(channel.event_fd().clear());
        }
    }
}

#[test]
fn a_destroyed_cq_notifies_nobody() {
    on_both_chips(|bench| {
        let mut hosts = bench.hosts();
        let [mut end, _peer] = Endpoint::pair(&mut hosts, ALL_ACCESS, 4, 16);
        let [host, _] = &mut hosts;
        end.arm(&mut host.device.arming(end.cq).unwrap(), Arm::All);
        complete_one(bench, &mut end);
        host.device.destroy_qp(end.qpn).unwrap();
        host.device.destroy_cq(end.cq).unwrap();
        assert!(host.device.prepare_sleep().is_some(), "its entry is gone");
        assert!(host.device.arming(end.cq).is_err());
        let _successor = Endpoint::new(host, ALL_ACCESS, 4, 16);
        assert_eq!(events(bench, &mut host.device), []);
    });
}

#[test]
fn an_srq_below_its_limit_is_one_event_for_each_arming() {
    on_both_chips(|bench| {
        let Host { mut device, pd, .. } = Host::new(bench.open(0), "192.0.2.1");
        let ring = SharedReceiveRing::new(device.dma(), 8).unwrap();
        let srq = device.create_srq(pd, (&ring).into(), 0).unwrap();
        for _ in 0..10 {
            device.arm_srq(srq, 0).unwrap();
            assert_eq!(events(bench, &mut device), []);
            device.arm_srq(srq, 1).unwrap();
            assert_eq!(events(bench, &mut device), [Event::SrqLimitReached(srq)]);
        }
        assert!(device.arm_srq(srq, u32::MAX).is_err());
    });
}

#[test]
fn frames_and_firmware_events_interrupt_a_sleeper() {
    on_both_chips(|bench| {
        let mut device = bench.open(0);
        for _ in 0..10 {
            assert_eq!(events(bench, &mut device), []);
            assert!(device.prepare_sleep().unwrap() > bench.now());
            bench.run_for(SETTLING);
            assert!(!was_interrupted(&device));
            bench.cards[0].inject_frame(&broadcast());
            bench.run_for(SETTLING);
            assert!(was_interrupted(&device) && device.prepare_sleep().is_none());
            assert_eq!(device.receive_frame(), Some(&broadcast()[..]));
        }
        assert_eq!(events(bench, &mut device), []);
        assert!(device.prepare_sleep().is_some());
        bench.cards[0].inject(Fault::LinkDown);
        bench.run_for(SETTLING);
        assert!(was_interrupted(&device));
        assert!(matches!(device.poll_event(), Some(Event::Link(link)) if !link.up));
    });
}

/// Real time, for a card that one thread has to itself.
struct Stepping(Card);

impl Clock for Stepping {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn relax(&mut self) {
        self.0.step(Instant::now());
    }
}

/// Sleeps until a frame has come, and counts the sleeps that lasted until the next health check.
fn sleep_for_frame(card: &Card, device: &mut Device, timeouts: &mut u32) {
    let interrupts = device.interrupts();
    let descriptors: Vec<_> = interrupts.iter().map(AsFd::as_fd).collect();
    while device.receive_frame().is_none() {
        device.poll_event();
        if let Some(until) = device.prepare_sleep() {
            let limit = until.saturating_duration_since(Instant::now());
            card.sleep(&descriptors, limit).unwrap();
            *timeouts += u32::from(Instant::now() >= until);
        }
    }
}

#[test]
fn a_sleeping_card_is_woken_by_every_frame_on_a_switch_or_a_socket() {
    const ROUNDS: u32 = 2000;
    let folder = tempfile::tempdir().unwrap();
    let socket = format!("socket={}", folder.path().join("wire").display());
    for wire in ["wire=sleepers", &socket] {
        let ends = [true, false].map(|starts| {
            let card = Card::new(&format!("chip=p7,{wire}").parse().unwrap()).unwrap();
            let clock = Box::new(Stepping(card.clone()));
            let device = Device::open(card.function(), Config::default(), clock).unwrap();
            (starts, card, device)
        });
        let threads = ends.map(|(starts, card, mut device)| {
            thread::spawn(move || {
                let mut timeouts = 0;
                for _ in 0..ROUNDS {
                    assert!(!starts || device.send_frame(&broadcast()));
                    sleep_for_frame(&card, &mut device, &mut timeouts);
                    assert!(starts || device.send_frame(&broadcast()));
                }
                while card.step(Instant::now()) {}
                (timeouts, device)
            })
        });
        // A health check falls due now and then; without wake-ups every round would end in one.
        for (timeouts, _device) in threads.map(|thread| thread.join().unwrap()) {
            assert!(
                timeouts < ROUNDS / 2,
                "{timeouts} sleeps timed out on {wire}"
            );
        }
    }
}
