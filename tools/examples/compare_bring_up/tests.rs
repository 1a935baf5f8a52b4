use serde_json::json;

use crate::log::Command;
use crate::scenario::Phases;
use crate::{difference, table};

fn log(commands: &[(&str, u64)]) -> Vec<Command> {
    let command = |&(name, value): &(&str, u64)| json!({ "name": name, "fields": { "mru": value, "pbl": value } });
    serde_json::from_value(commands.iter().map(command).collect()).unwrap()
}

fn problems(ours: &[(&str, u64)], rows: &str) -> Vec<String> {
    let linux = log(&[
        ("VNIC_ALLOC", 1),
        ("INITIALIZE_FW", 1),
        ("FUNC_DRV_UNRGTR", 1),
    ]);
    let ours = Phases {
        start: log(ours),
        work: Vec::new(),
        stop: log(&[("FUNC_DRV_UNRGTR", 1)]),
    };
    let manual = format!("{}\n|-|\n{rows}", table::HEADING);
    table::check(
        &table::parse(&manual).unwrap(),
        "p5",
        "pf",
        &difference::find(&ours, &linux),
    )
}

const SAME: [(&str, u64); 2] = [("VNIC_ALLOC", 1), ("INITIALIZE_FW", 1)];
const OTHER_VALUE: [(&str, u64); 2] = [("VNIC_ALLOC", 2), ("INITIALIZE_FW", 1)];

#[test]
fn each_kind_of_difference_needs_a_row() {
    assert_eq!(problems(&SAME, ""), [""; 0]);
    assert_eq!(
        problems(&OTHER_VALUE, ""),
        ["unlisted: VNIC_ALLOC mru: ours 2; Linux's 1"]
    );
    assert_eq!(
        problems(&SAME[..1], ""),
        ["unlisted: INITIALIZE_FW: ours not sent; Linux's sent"]
    );
    assert_eq!(problems(&[SAME[1], SAME[0]], "").len(), 1);
    assert_eq!(problems(&[("VNIC_ALLOC", 0), SAME[1]], "").len(), 2);
}

#[test]
fn a_row_holds_only_for_its_value_and_chip_and_while_it_is_needed() {
    assert_eq!(
        problems(&OTHER_VALUE, "| `VNIC_ALLOC` | `mru` | `2` | | Why |"),
        [""; 0]
    );
    assert!(
        problems(&OTHER_VALUE, "| `VNIC_ALLOC` | `mru` | `3` | | Why |")[0].starts_with("unlisted")
    );
    assert!(
        problems(&OTHER_VALUE, "| `VNIC_ALLOC` | `mru` | `2` | P7 | Why |")[0]
            .starts_with("unlisted")
    );
    assert!(
        problems(
            &OTHER_VALUE,
            "| `VNIC_ALLOC` | `mru` | `2` | P5, VF | Why |"
        )[0]
        .starts_with("unlisted")
    );
    assert!(problems(&SAME, "| `VNIC_ALLOC` | `mru` | `2` | | Why |")[0].starts_with("stale"));
}
