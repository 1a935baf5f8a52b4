//! What to run: the tests, the flags that each takes, and their defaults.

use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::args::{Connection, FOR_THE_REST, Mode, Workload};
use super::ipoib;

const LATENCY_SIZE: usize = 64;
const BANDWIDTH_SIZE: usize = 65_536;
const ATOMIC_SIZE: usize = size_of::<u64>();
const LARGEST_MESSAGE: usize = 256 << 20;
/// Where `-a` stops, as in perftest.
const LARGEST_OF_ALL: usize = 8 << 20;
/// How much less than the path MTU an IPoIB link in datagram mode carries.
const IPOIB_OVERHEAD: usize = 4;
const DURATION: Duration = Duration::from_secs(1);
const DURATION_OF_MANY: Duration = Duration::from_millis(200);
const TOUR_DURATION: Duration = Duration::from_millis(500);
const TX_DEPTH: u32 = 128;
const RX_DEPTH: u32 = 512;
/// These leave room for the ends' own messages in the receives that an IPoIB link keeps posted.
const DATAGRAM_WINDOW: u32 = 480;
const CONNECTED_WINDOW: u32 = 120;
const POST_LIST: u32 = 32;
/// The library's default for what a core's queues may add up to, and its limit.
const WORK_REQUESTS: RangeInclusive<u32> = 8192..=1 << 19;

/// How messages travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Operation {
    Ipoib,
    Send,
    Write,
    Read,
    Atomic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Metric {
    Bandwidth,
    Latency,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Test {
    pub operation: Operation,
    pub metric: Metric,
}

const TESTS: [(&str, Operation, Metric); 9] = [
    ("ipoib_bw", Operation::Ipoib, Metric::Bandwidth),
    ("ipoib_lat", Operation::Ipoib, Metric::Latency),
    ("send_bw", Operation::Send, Metric::Bandwidth),
    ("send_lat", Operation::Send, Metric::Latency),
    ("write_bw", Operation::Write, Metric::Bandwidth),
    ("write_lat", Operation::Write, Metric::Latency),
    ("read_bw", Operation::Read, Metric::Bandwidth),
    ("read_lat", Operation::Read, Metric::Latency),
    ("atomic_lat", Operation::Atomic, Metric::Latency),
];

impl Test {
    /// Also takes perftest's spelling, such as `ib_send_bw`.
    pub(super) fn named(text: &str) -> Result<Self, String> {
        let wanted = text.to_ascii_lowercase().replace('-', "_");
        let wanted = wanted.strip_prefix("ib_").unwrap_or(&wanted);
        let found = TESTS.into_iter().find(|&(name, ..)| name == wanted);
        found
            .map(|(_, operation, metric)| Self { operation, metric })
            .ok_or_else(|| {
                format!(
                    "there is no test `{text}`; choose among {}. {FOR_THE_REST}",
                    TESTS.map(|test| test.0).join(", ")
                )
            })
    }

    pub(super) fn name(self) -> &'static str {
        let found = TESTS
            .into_iter()
            .find(|test| (test.1, test.2) == (self.operation, self.metric));
        found.map_or("an unknown test", |test| test.0)
    }

    /// Whether the far end takes no part, so that a latency is a whole round trip.
    pub(super) fn is_fetch(self) -> bool {
        matches!(self.operation, Operation::Read | Operation::Atomic)
    }

    /// Whether the flag with this long name has an effect.
    fn takes(self, flag: &str) -> bool {
        use Operation::{Atomic, Ipoib, Send, Write};
        let (operation, is_stream) = (self.operation, self.metric == Metric::Bandwidth);
        match flag {
            "all" => operation != Atomic,
            "mode" => operation == Ipoib,
            "connection" => operation != Ipoib,
            "qp" | "tx-depth" | "cq-mod" => is_stream && operation != Ipoib,
            "rx-depth" => operation == Send || (is_stream && operation == Ipoib),
            "post_list" | "bidirectional" => is_stream,
            "inline_size" => matches!(operation, Send | Write),
            _ => true,
        }
    }
}

impl Workload {
    /// The flags that were given, by long name.
    fn given(&self) -> Map<String, Value> {
        let Ok(Value::Object(mut flags)) = serde_json::to_value(self) else {
            unreachable!("a struct is a JSON object");
        };
        flags.retain(|_, value| !matches!(value, Value::Null | Value::Bool(false)));
        flags
    }

    /// Refuses a flag that `test`, or the tour, would ignore.
    pub(super) fn check(&self, test: Option<Test>) -> Result<(), String> {
        let takes = |flag: &str| match test {
            Some(test) => test.takes(flag),
            None => ["iters", "duration", "mode", "verify"].contains(&flag),
        };
        let name = test.map_or("the tour; name a test", Test::name);
        let is_ignored = |flag: &&String| !takes(flag) && (*flag != "qp" || self.qps() > 1);
        if let Some(flag) = self.given().keys().find(is_ignored) {
            return Err(format!("--{flag} does not apply to {name}"));
        }
        let is_send = test.is_some_and(|test| test.operation == Operation::Send);
        if self.connection == Some(Connection::Ud) && !is_send {
            return Err(format!("{name} needs -c RC: a UD QP can only send"));
        }
        let most = self.ipoib_window();
        if !is_send && self.rx_depth.is_some_and(|depth| depth > most) {
            return Err(format!(
                "--rx-depth is above the {most} that IPoIB has room for in this mode"
            ));
        }
        let (needed, most) = (self.work_requests(test), WORK_REQUESTS.end());
        if needed > *most {
            return Err(format!(
                "the queues add up to {needed} work requests, above a core's {most}; lower -q, -t or -r"
            ));
        }
        let depth = self.tx_depth();
        let has_send_queue = test.is_some_and(|test| test.takes("tx-depth"));
        match self.post_list {
            Some(list) if has_send_queue && list > depth => Err(format!(
                "--post_list {list} is above the send queue's depth of {depth}; raise -t"
            )),
            _ => Ok(()),
        }
    }

    /// Refuses a client whose workload contradicts a flag that this server was given.
    pub(super) fn check_client(&self, client: &Self) -> Result<(), String> {
        let theirs = client.given();
        match self
            .given()
            .iter()
            .find(|&(flag, value)| theirs.get(flag) != Some(value))
        {
            Some((flag, _)) => Err(format!(
                "the ends differ in --{flag}; give both the same, or leave it out on the server"
            )),
            None => Ok(()),
        }
    }

    pub(super) fn qps(&self) -> u32 {
        self.qp.unwrap_or(1)
    }

    /// The room that a core needs for the QPs of `test`.
    pub(super) fn work_requests(&self, test: Option<Test>) -> u32 {
        let Some(test) = test.filter(|_| self.qps() > 1) else {
            return *WORK_REQUESTS.start();
        };
        let each = [self.tx_depth(), self.window(test), self.post_list()];
        let each = each.into_iter().fold(0, u32::saturating_add);
        each.saturating_mul(self.qps()).max(*WORK_REQUESTS.start())
    }

    pub(super) fn tx_depth(&self) -> u32 {
        self.tx_depth.unwrap_or(TX_DEPTH)
    }

    /// The most messages on their way by each QP: what the receiver has room for, or else the sender.
    pub(super) fn window(&self, test: Test) -> u32 {
        match test.operation {
            Operation::Ipoib => self.rx_depth.unwrap_or(self.ipoib_window()),
            Operation::Send => self.rx_depth.unwrap_or(RX_DEPTH),
            _ => self.tx_depth(),
        }
    }

    fn ipoib_window(&self) -> u32 {
        if self.is_reliable() {
            CONNECTED_WINDOW
        } else {
            DATAGRAM_WINDOW
        }
    }

    pub(super) fn post_list(&self) -> u32 {
        self.post_list.unwrap_or(POST_LIST.min(self.tx_depth()))
    }

    pub(super) fn is_reliable(&self) -> bool {
        self.mode != Some(Mode::Ud) && self.connection != Some(Connection::Ud)
    }
}

/// When a round ends.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Limit {
    Messages(u64),
    Time(Duration),
}

impl Limit {
    /// How much of the round is over, from 0 to 1 and beyond.
    pub(super) fn progress(self, sent: u64, elapsed: Duration) -> f64 {
        match self {
            Self::Messages(count) => sent as f64 / count as f64,
            Self::Time(time) => elapsed.div_duration_f64(time),
        }
    }

    /// How many messages the round has, as far as is known. It is `at_least` once time is up.
    #[inline]
    pub(super) fn total(self, at_least: u64, elapsed: Duration) -> u64 {
        match self {
            Self::Messages(count) => count,
            Self::Time(time) if elapsed < time => u64::MAX,
            Self::Time(_) => at_least,
        }
    }
}

/// One line of the results.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Round {
    pub test: Test,
    pub size: usize,
    pub limit: Limit,
}

/// What the two ends do between opening their devices and closing them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Stage {
    /// None for the tour.
    pub test: Option<Test>,
    pub workload: Workload,
}

impl Stage {
    /// The tour opens the devices once in each mode.
    pub(super) fn all(test: Option<Test>, workload: &Workload) -> Vec<Self> {
        let stage = |mode| Self {
            test,
            workload: Workload {
                mode,
                ..workload.clone()
            },
        };
        match (test, workload.mode) {
            (None, None) => vec![stage(Some(Mode::Ud)), stage(Some(Mode::Cm))],
            (_, mode) => vec![stage(mode)],
        }
    }

    pub(super) fn name(&self) -> &'static str {
        self.test.map_or("tour", Test::name)
    }

    pub(super) fn operation(&self) -> Operation {
        self.test.map_or(Operation::Ipoib, |test| test.operation)
    }

    /// The mode of the IPoIB link. For verbs it only carries the ends' own messages.
    pub(super) fn mode(&self) -> Mode {
        match self.operation() {
            Operation::Ipoib => self.workload.mode.unwrap_or_default(),
            _ => Mode::Ud,
        }
    }

    /// `ud`, `cm` or `rc`.
    pub(super) fn transport(&self) -> &'static str {
        match (self.workload.is_reliable(), self.operation()) {
            (false, _) => "ud",
            (true, Operation::Ipoib) => "cm",
            (true, _) => "rc",
        }
    }

    /// The sizes that its messages may have, where the IPoIB link has this MTU.
    pub(super) fn sizes(&self, mtu: usize) -> RangeInclusive<usize> {
        match self.operation() {
            Operation::Ipoib => ipoib::HEADER_LEN..=mtu,
            Operation::Atomic => ATOMIC_SIZE..=ATOMIC_SIZE,
            _ if self.workload.is_reliable() => 1..=LARGEST_MESSAGE,
            _ => 1..=mtu + IPOIB_OVERHEAD,
        }
    }

    pub(super) fn rounds(&self, mtu: usize) -> Result<Vec<Round>, String> {
        let (least, most) = self.sizes(mtu).into_inner();
        let Workload {
            size,
            all,
            iters,
            duration,
            ..
        } = self.workload;
        let round = |test, size, usual| {
            let limit = iters.map_or(Limit::Time(duration.unwrap_or(usual)), Limit::Messages);
            Round { test, size, limit }
        };
        let Some(test) = self.test else {
            let stops = [
                (Metric::Bandwidth, LATENCY_SIZE),
                (Metric::Bandwidth, most),
                (Metric::Latency, LATENCY_SIZE),
            ];
            let test = |metric| Test {
                operation: Operation::Ipoib,
                metric,
            };
            return Ok(stops
                .map(|(metric, size)| round(test(metric), size, TOUR_DURATION))
                .into());
        };
        if all {
            let most = most.min(LARGEST_OF_ALL);
            let powers = (1..usize::BITS).map(|power| 1 << power);
            let sizes = powers
                .filter(|size| (least..most).contains(size))
                .chain([most]);
            return Ok(sizes
                .map(|size| round(test, size, DURATION_OF_MANY))
                .collect());
        }
        let usual = if test.metric == Metric::Latency {
            LATENCY_SIZE
        } else {
            BANDWIDTH_SIZE
        };
        match size.unwrap_or(usual.clamp(least, most)) {
            size if (least..=most).contains(&size) => Ok(vec![round(test, size, DURATION)]),
            size => Err(format!(
                "-s {size} is out of range: {} over {} carries {least} to {most} bytes here",
                test.name(),
                self.transport().to_uppercase()
            )),
        }
    }
}
