//! Registering makes no copy. This is a program of its own, since it measures the whole process.

#![cfg(feature = "sim")]

use std::sync::Arc;

use pmd::Nic;
use pmd::verbs::Access;

fn resident_kib() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
    line.unwrap().trim_end_matches("kB").trim().parse().unwrap()
}

#[test]
fn registering_a_gibibyte_adds_under_5_percent_to_resident_memory() -> pmd::Result<()> {
    let nic = Nic::builder("sim:wire=resident", "192.0.2.1/24".parse()?).open()?;
    let core = nic.ports()?.remove(0).start()?;
    let table = vec![1; 1 << 30];
    let before = resident_kib();
    assert!(before > table.len() / 1024);
    let check = |form| {
        let added = resident_kib().saturating_sub(before);
        println!("{form}: {added} KiB added to {before} KiB");
        assert!(added < before / 20);
    };

    let owned = core.register_owned(table, Access::READ | Access::WRITE)?;
    check("owned");
    let pool = core.register_pool(owned.into_inner(), 64 << 10)?;
    check("pool");
    let _shared = core.register_shared(Arc::new(pool.into_inner().unwrap()), Access::READ)?;
    check("shared");
    Ok(())
}
