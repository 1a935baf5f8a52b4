//! The module `cache`.

use std::path::Path;
use std::time::Duration;

use pmd::Result;
use pmd::cache::{
    Counters, DomainError, Group, Monitor, MonitorBuilder, Reading, Sampler, Source, Summary,
};

fn counters() {
    let _: fn(&Counters, &Counters) -> Reading = Counters::rate_since;
}

fn domain_error() {
    let _: fn(&DomainError) -> &'static str = DomainError::name;
}

fn group() {
    let _: fn(&Group) -> Reading = Group::occupancy;
    let _: fn(&Group) -> Option<Counters> = Group::total_traffic;
    let _: fn(&Group) -> Option<Counters> = Group::local_traffic;
    let _: fn(Group, Duration) -> Result<Sampler> = Group::sample;
}

fn monitor() {
    let _: fn() -> MonitorBuilder = Monitor::builder;
    let _: fn(&Monitor) -> Source = Monitor::source;
    let _: fn(&Monitor, u32) -> Result<Group> = Monitor::watch_process;
    let _: fn(&Monitor) -> Result<Group> = Monitor::watch_this_thread;
    let _: fn(&Monitor, &str) -> Result<Group> = Monitor::watch_group;
}

fn monitor_warnings(value: &Monitor) -> impl Iterator<Item = &str> {
    Monitor::warnings(value)
}

fn monitor_watch_cpus<A: IntoIterator<Item = usize>>() {
    let _: fn(&Monitor, A) -> Result<Group> = Monitor::watch_cpus;
}

fn monitor_builder() {
    let _: fn(MonitorBuilder, Source) -> MonitorBuilder = MonitorBuilder::source;
    let _: fn(MonitorBuilder, Duration) -> MonitorBuilder = MonitorBuilder::deadline;
    let _: fn(MonitorBuilder) -> Result<Monitor> = MonitorBuilder::open;
}

fn monitor_builder_resctrl<A: AsRef<Path>>() {
    let _: fn(MonitorBuilder, A) -> MonitorBuilder = MonitorBuilder::resctrl;
}

fn monitor_builder_polling_cpus<A: IntoIterator<Item = usize>>() {
    let _: fn(MonitorBuilder, A) -> MonitorBuilder = MonitorBuilder::polling_cpus;
}

fn reading() {
    let _: fn(&Reading) -> Option<u64> = Reading::total;
    let _: fn(&Reading) -> bool = Reading::is_complete;
}

fn reading_domains(value: &Reading) -> impl Iterator<Item = (u32, Result<u64, DomainError>)> {
    Reading::domains(value)
}

fn sampler() {
    let _: fn(&Sampler) -> Option<Summary> = Sampler::latest;
}

fn source() {
    let _ = [Source::Auto, Source::Msr, Source::Resctrl];
}

fn summary() {
    let _: fn(Summary) -> u64 = |value| value.bytes;
    let _: fn(Summary) -> bool = |value| value.complete;
}
