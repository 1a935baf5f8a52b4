use std::time::Instant;
use std::{fs, thread};

use bnxt_diag::{CompletionStatus, QpRecord};

use super::*;

const PATIENCE: Duration = Duration::from_secs(20);

#[test]
fn a_cores_occupancy_or_its_failure_reaches_stats_and_qp_records() {
    let tree = tempfile::tempdir().unwrap();
    let domain = tree.path().join("mon_data/mon_L3_00");
    fs::create_dir_all(&domain).unwrap();
    fs::write(domain.join("llc_occupancy"), "4096\n").unwrap();
    let monitor = Monitor::builder()
        .resctrl(&tree)
        .deadline(PATIENCE)
        .open()
        .unwrap()
        .0;
    let hub = Hub::new();
    let _probes = [0, 1].map(|core| hub.core_probe(core));
    let cores = CoreMonitor {
        monitor,
        hub: Arc::clone(&hub),
        polling_cpus: Vec::new(),
    };

    // No kernel is behind the tree, so it has no room for new groups.
    assert!(cores.watch_this_core(0, None).is_none());
    let _sampler = cores.watch(1, &Target::Group("/".into())).unwrap();
    let of_core = |core: usize| hub.stats().cores[core].cache.clone();
    let start = Instant::now();
    while of_core(1).is_none() && start.elapsed() < PATIENCE {
        thread::sleep(Duration::from_millis(1));
    }
    assert!(of_core(0).unwrap().error.unwrap().contains("mon_groups"));
    assert_eq!(of_core(1).unwrap().total_bytes, Some(4096));

    for core in [Some(0), Some(1), None] {
        let status = CompletionStatus::RetryExcErr;
        hub.record_qp(QpRecord {
            core,
            status,
            ..QpRecord::default()
        });
    }
    let recorded: Vec<_> = hub
        .dump()
        .entries
        .into_iter()
        .map(|record| record.cache)
        .collect();
    assert_eq!(recorded, [None, of_core(1), None]);
}

#[test]
fn cores_are_measured_through_the_registers_only_on_request() {
    let reason = check_consent(Source::Auto, perfmon::Source::Msr).unwrap_err();
    for words in ["resctrl is not mounted", "--cache-source msr", "taints"] {
        assert!(reason.contains(words), "{reason}");
    }
    assert_eq!(check_consent(Source::Msr, perfmon::Source::Msr), Ok(()));
    assert_eq!(
        check_consent(Source::Auto, perfmon::Source::Resctrl),
        Ok(())
    );
}
