//! A TCP relay that makes MinIO look far away, and lists the requests that pass.
//!
//! It is a process of its own, so that its CPU time is not the client's. It relies on HTTP/1.1
//! without pipelining: the two directions take turns.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::pipe::{SpliceFlags, fcntl_setpipe_size, pipe, splice};

use crate::measure::MeasuredProcess;
use crate::support::process::{Process, free_ports};

pub const ARGUMENT: &str = "--relay";
const STEP: usize = 256 << 10;
/// How much lost time a connection may make up, so that late wake-ups do not lower its rate.
const CATCH_UP: Duration = Duration::from_millis(5);

#[derive(Clone, Copy)]
pub struct Limits {
    pub first_byte: Duration,
    /// For the responses of each connection.
    pub bytes_per_second: f64,
}

impl Limits {
    pub const NONE: Self = Self { first_byte: Duration::ZERO, bytes_per_second: f64::INFINITY };
}

pub struct Relay {
    process: Process,
    pub measured: MeasuredProcess,
    pub port: u16,
}

impl Relay {
    pub fn start(upstream: u16, limits: Limits) -> Self {
        let port = free_ports(1);
        let numbers = [
            port.into(),
            upstream.into(),
            limits.first_byte.as_secs_f64(),
            limits.bytes_per_second,
        ];
        let mut command = Command::new(std::env::current_exe().expect("this program's path"));
        command.arg(ARGUMENT).args(numbers.map(|number| number.to_string()));
        let (mut process, measured) =
            MeasuredProcess::start("relay", || Process::spawn(&mut command));
        process.wait_for_log("listening");
        Self { process, measured, port }
    }

    /// The path and query of each request so far.
    pub fn requests(&self) -> Vec<String> {
        self.process.stdout().lines().map(str::to_owned).collect()
    }

    pub fn segment_requests(&self) -> usize {
        self.requests().iter().filter(|path| path.contains(".log")).count()
    }
}

pub fn main(arguments: &[String]) -> ! {
    let number = |nth: usize| arguments[nth].parse::<f64>().expect("a number");
    let port = number(0) as u16;
    let upstream = number(1) as u16;
    let limits =
        Limits { first_byte: Duration::from_secs_f64(number(2)), bytes_per_second: number(3) };
    let listener = TcpListener::bind(("127.0.0.1", port)).expect("a free port");
    eprintln!("listening");
    loop {
        let (client, _) = listener.accept().expect("a connection");
        std::thread::spawn(move || join(&client, upstream, limits));
    }
}

fn join(client: &TcpStream, upstream: u16, limits: Limits) -> io::Result<()> {
    let server = TcpStream::connect(("127.0.0.1", upstream))?;
    let asked = AtomicBool::new(false);
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    // When either direction ends, the other must too.
    let close = |_| [client, &server].map(|socket| socket.shutdown(Shutdown::Both).is_ok());
    std::thread::scope(|scope| {
        scope.spawn(|| close(pass_requests(client, &server, &asked)));
        close(pass_responses(&server, client, &asked, limits));
    });
    Ok(())
}

fn pass_requests(mut from: &TcpStream, mut to: &TcpStream, asked: &AtomicBool) -> io::Result<()> {
    let mut buffer = vec![0; STEP];
    while let len @ 1.. = from.read(&mut buffer)? {
        if !asked.swap(true, Ordering::SeqCst) {
            let path = buffer[..len].split(|&byte| byte == b' ').nth(1).unwrap_or_default();
            println!("{}", path.escape_ascii());
        }
        to.write_all(&buffer[..len])?;
    }
    Ok(())
}

/// Splices, because a copy would take CPU time from the servers.
fn pass_responses(
    from: &TcpStream,
    to: &TcpStream,
    asked: &AtomicBool,
    limits: Limits,
) -> io::Result<()> {
    let (out_of_pipe, into_pipe) = pipe()?;
    let mut due = Instant::now();
    fcntl_setpipe_size(&into_pipe, STEP)?;
    while let mut len @ 1.. = splice(from, None, &into_pipe, None, STEP, SpliceFlags::empty())? {
        let now = Instant::now();
        let first = asked.swap(false, Ordering::SeqCst);
        due = if first { now + limits.first_byte } else { due.max(now - CATCH_UP) };
        due += Duration::from_secs_f64(len as f64 / limits.bytes_per_second);
        sleep(due.saturating_duration_since(now));
        while len > 0 {
            len -= splice(&out_of_pipe, None, to, None, len, SpliceFlags::empty())?;
        }
    }
    Ok(())
}
