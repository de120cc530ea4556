//! Medians, spreads and verdicts, as Markdown.

use std::fmt;
use std::net::{TcpListener, TcpStream};

use crate::measure::Sample;
use crate::settings::{FULL_RUNS, FULL_SIZE, MIB, runs, size};

/// Sorted measurements. It shows as the median, with the least and greatest.
pub struct Spread(Vec<f64>);

impl FromIterator<f64> for Spread {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        let mut values = Vec::from_iter(values);
        assert!(!values.is_empty(), "nothing was measured");
        values.sort_by(f64::total_cmp);
        Self(values)
    }
}

impl Spread {
    pub fn median(&self) -> f64 {
        (self.0[(self.0.len() - 1) / 2] + self.0[self.0.len() / 2]) / 2.0
    }

    pub fn percentile(&self, percent: usize) -> f64 {
        self.0[(self.0.len() * percent).div_ceil(100) - 1]
    }

    pub fn max(&self) -> f64 {
        self.percentile(100)
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} ({}–{})", figure(self.median()), figure(self.0[0]), figure(self.max()))
    }
}

/// About three digits.
pub fn figure(value: f64) -> String {
    let decimals = match value.abs() {
        _ if value.fract() == 0.0 => 0,
        100.0.. => 0,
        10.0.. => 1,
        1.0.. => 2,
        _ => 3,
    };
    format!("{value:.decimals$}")
}

pub fn rate(samples: &[Sample]) -> Spread {
    samples.iter().map(Sample::rate).collect()
}

pub fn seconds(samples: &[Sample]) -> Spread {
    samples.iter().map(|sample| sample.seconds).collect()
}

/// How many times as fast as `theirs`, by medians.
pub fn speedup(ours: &[Sample], theirs: &[Sample]) -> f64 {
    rate(ours).median() / rate(theirs).median()
}

/// Over all runs together, because the kernel counts in ticks of 10 ms.
pub fn cpu_per_gibibyte(samples: &[Sample], name: &str) -> f64 {
    let cpu: f64 = samples.iter().map(|sample| sample.used(name).cpu_seconds).sum();
    cpu / samples.iter().map(Sample::gibibytes).sum::<f64>()
}

pub fn peak(samples: &[Sample], name: &str) -> f64 {
    samples.iter().map(|sample| sample.used(name).peak_mebibytes).collect::<Spread>().max()
}

pub fn table<const N: usize>(heads: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    println!("| {} |\n|{}", heads.join(" | "), "---|".repeat(N));
    rows.into_iter().for_each(|row| println!("| {} |", row.join(" | ")));
    println!();
}

pub fn contestants(rows: &[(&str, &[Sample])]) {
    let rows = rows.iter().map(|&(label, samples)| {
        let each = |value: fn(&[Sample], &str) -> f64| {
            let names = samples[0].usage.iter().map(|usage| usage.name);
            let cells = names.map(|name| format!("{name} {}", figure(value(samples, name))));
            cells.collect::<Vec<_>>().join(", ")
        };
        let rate = rate(samples).to_string();
        let seconds = seconds(samples).to_string();
        [label.to_owned(), rate, seconds, each(cpu_per_gibibyte), each(peak)]
    });
    table(["Contestant", "MiB/s", "Seconds", "CPU seconds per GiB", "Peak RSS, MiB"], rows);
}

#[derive(Clone, Copy)]
pub enum Bound {
    AtLeast(f64),
    Above(f64),
    AtMost(f64),
    Under(f64),
}

pub struct Target {
    what: String,
    value: f64,
    unit: &'static str,
    bound: Bound,
}

impl Target {
    pub fn new(what: impl Into<String>, value: f64, unit: &'static str, bound: Bound) -> Self {
        Self { what: what.into(), value, unit, bound }
    }

    fn row(&self) -> [String; 4] {
        let Self { what, value, unit, bound } = self;
        let (words, limit, met) = match bound {
            Bound::AtLeast(limit) => ("at least", limit, value >= limit),
            Bound::Above(limit) => ("above", limit, value > limit),
            Bound::AtMost(limit) => ("at most", limit, value <= limit),
            Bound::Under(limit) => ("under", limit, value < limit),
        };
        let verdict = if met { "met" } else { "MISSED" };
        // Rounding must not make a near miss look like the limit itself.
        let rounded =
            Some(figure(*value)).filter(|shown| value == limit || shown.parse() != Ok(*limit));
        let result = rounded.unwrap_or_else(|| format!("{value:.4}")) + unit;
        let target = format!("{words} {limit}{unit}");
        [what.clone(), result, target, verdict.to_owned()]
    }
}

pub fn targets(targets: &[Target]) {
    if !targets.is_empty() {
        table(["Measure", "Result", "Target", "Verdict"], targets.iter().map(Target::row));
    }
}

/// What a connection over loopback gets, which a route can set.
fn congestion_control() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").expect("a free port");
    let socket = listener.local_addr().and_then(TcpStream::connect).expect("a connection");
    let name = socket2::SockRef::from(&socket).tcp_congestion().expect("its congestion control");
    String::from_utf8_lossy(&name).trim_end_matches('\0').to_uppercase()
}

pub fn begin() {
    let read = |path: &str| std::fs::read_to_string(path).expect("Linux's /proc");
    let field = |path: &str, name: &str| {
        let text = read(path);
        let line = text.lines().find(|line| line.starts_with(name))?;
        Some(line.split_once(':')?.1.trim().to_owned())
    };
    let cores = std::thread::available_parallelism().expect("a count of cores");
    let model = field("/proc/cpuinfo", "model name").unwrap_or(std::env::consts::ARCH.into());
    let memory = field("/proc/meminfo", "MemTotal")
        .and_then(|total| total.strip_suffix(" kB")?.parse::<f64>().ok())
        .expect("the size of memory");
    let load = read("/proc/loadavg");
    println!(
        "Hardware: {cores} cores of {model}, {:.0} GiB of memory, Linux {}. Clients and servers \
         share it, over loopback with {}. The load average was {} at the start.\n",
        memory / MIB as f64,
        read("/proc/sys/kernel/osrelease").trim(),
        congestion_control(),
        load.split(' ').next().unwrap_or_default(),
    );
    println!(
        "Unless a part says otherwise, a run moves {} MiB of random 1 KiB records, in batches of \
         64, over 4 partitions with a connection each. Contestants take turns. A figure is the \
         median (least–greatest) of {} runs after a warm-up, and a ratio is of medians.\n",
        size() / MIB,
        runs(),
    );
    if size() < FULL_SIZE || runs() < FULL_RUNS || cfg!(debug_assertions) {
        println!(
            "**This is a trial. The targets need a release build, 1 GiB and {FULL_RUNS} runs.**\n"
        );
    }
}
