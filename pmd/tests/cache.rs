//! The cache monitor, on a resctrl tree with no kernel behind it.

use std::fs;

use pmd::ErrorKind;
use pmd::cache::Monitor;

#[test]
fn an_empty_list_of_cpus_is_the_callers_mistake_and_not_the_hosts() {
    let tree = tempfile::tempdir().unwrap();
    let domain = tree.path().join("mon_data/mon_L3_00");
    fs::create_dir_all(&domain).unwrap();
    fs::write(domain.join("llc_occupancy"), "0\n").unwrap();
    let monitor = Monitor::builder().resctrl(&tree).open().unwrap();
    assert_eq!(
        monitor.watch_cpus([]).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
    assert_eq!(
        monitor.watch_group("absent").unwrap_err().kind(),
        ErrorKind::Host
    );
}
