//! Device strings and fault lines.

use std::time::Duration;

use bnxt_sim::wire::{Faults, Medium};
use bnxt_sim::{Chip, Fault, Options, RecurringFault};
use proptest::proptest;

#[test]
fn every_option_is_read() {
    let text = "sim:chip=P7,mac=02:ab:00:00:00:09,mtu=9000,wire=lab,pcap=w.pcap,loss=0.1,\
                reorder=0.2,dup=0.3,corrupt=1,seed=5,fault=flap,every=0.5";
    let options: Options = text.parse().unwrap();
    assert_eq!((options.chip, options.mtu), (Chip::P7, Some(9000)));
    assert_eq!(options.mac, Some([2, 0xab, 0, 0, 0, 9]));
    assert_eq!(options.wire.medium, Medium::Switch("lab".into()));
    assert_eq!(
        (options.wire.pcap, options.wire.seed),
        (Some("w.pcap".into()), 5)
    );
    assert_eq!(
        options.wire.faults,
        Faults {
            loss: 0.1,
            reorder: 0.2,
            dup: 0.3,
            corrupt: 1.0
        }
    );
    assert_eq!(options.fault, Some(RecurringFault::Flap));
    assert_eq!(options.fault_period, Duration::from_millis(500));
    assert_eq!(
        "sim".parse::<Options>().unwrap().wire.medium,
        Medium::Unplugged
    );
}

#[test]
fn a_bad_option_is_named_with_what_is_expected() {
    for (option, words) in [
        ("los=0.1", "there are iface"),
        ("loss", "NAME=VALUE"),
        ("loss=1.5", "0 to 1"),
        ("loss=NaN", "0 to 1"),
        ("chip=p4", "p5 or p7"),
        ("mtu=9501", "352 to 9500"),
        ("mac=01:00:00:00:00:01", "unicast"),
        ("mac=02:00:00:00:00:+1", "unicast"),
        ("socket=b", "only one"),
        ("every=inf", "seconds"),
        ("function=both", "pf or vf"),
        ("vfs=5", "0 to 4"),
        ("function=vf,vfs=1", "none of its own"),
        ("vlan=7", "need function=vf"),
        ("recovery=none", "flr or driver"),
    ] {
        let error = format!("sim:wire=a,{option}")
            .parse::<Options>()
            .unwrap_err()
            .to_string();
        assert!(error.contains(option) && error.contains(words), "{error}");
    }
}

#[test]
fn fault_lines_are_read() {
    let loss = Faults {
        loss: 0.01,
        ..Faults::default()
    };
    assert_eq!("wire loss=0.01 700".parse(), Ok(Fault::WireFor(loss, 700)));
    let late = Fault::LateAnswer("CREATE_QP".into(), Duration::from_millis(30));
    assert_eq!(" late CREATE_QP  30".parse(), Ok(late));
    assert!(
        "link-flap soon"
            .parse::<Fault>()
            .unwrap_err()
            .contains("milliseconds")
    );
}

proptest! {
    #[test]
    fn an_error_names_a_part_of_the_text(
        text in r"((mac|mtu|loss|seed|every|wire|\PC{0,3})=?([0-9a-f:.e-]{0,17}|\PC{0,4}),?){0,4}"
    ) {
        if let Err(error) = text.parse::<Options>() {
            let error = error.to_string();
            assert!(text.split(',').any(|option| error.contains(&format!("`{option}`"))), "{error}");
        }
        if let Ok(fault) = format!("wire {text}").parse::<Fault>() {
            assert!(matches!(fault, Fault::Wire(_) | Fault::WireFor(..)));
        }
    }
}
