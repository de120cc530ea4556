//! A TCP relay in front of MinIO that counts bytes, and can hold requests back.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex};

#[derive(Default)]
pub struct Tap {
    pub sent: AtomicU64,
    pub received: AtomicU64,
    /// Unless zero, the position in the sent stream of a byte to corrupt.
    pub corrupt_at: AtomicU64,
    held: Mutex<bool>,
    released: Condvar,
}

impl Tap {
    /// Returns the tap and its URL.
    pub fn start(target: u16) -> (Arc<Self>, String) {
        let tap = Arc::new(Self::default());
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let shared = tap.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect(("127.0.0.1", target)) else { continue };
                for (from, to, outbound) in [(&client, &server, true), (&server, &client, false)] {
                    let tap = shared.clone();
                    let from = from.try_clone().unwrap();
                    let to = to.try_clone().unwrap();
                    std::thread::spawn(move || tap.pump(from, to, outbound));
                }
            }
        });
        (tap, url)
    }

    /// While `held`, no byte passes in either direction.
    pub fn hold(&self, held: bool) {
        *self.held.lock().unwrap() = held;
        self.released.notify_all();
    }

    fn pump(&self, mut from: TcpStream, mut to: TcpStream, outbound: bool) {
        let mut buffer = vec![0; 1 << 16];
        to.set_nodelay(true).unwrap();
        while let Ok(len @ 1..) = from.read(&mut buffer) {
            let before =
                if outbound { &self.sent } else { &self.received }.fetch_add(len as u64, Relaxed);
            let target = self.corrupt_at.load(Relaxed);
            if outbound && target > 0 && (before..before + len as u64).contains(&target) {
                buffer[(target - before) as usize] ^= 1;
            }
            drop(self.released.wait_while(self.held.lock().unwrap(), |held| *held));
            if to.write_all(&buffer[..len]).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    }
}
