//! The options that every TCP connection gets.

use std::io;

use socket2::SockRef;
use tokio::net::TcpStream;

/// How much may wait in a socket to be sent under BBR. It does not limit what is in flight, as a small
/// send buffer would. By default megabytes queue there, which BBR then paces out from a timer at twice
/// the CPU time. Under CUBIC, the limit would only add wake-ups.
const UNSENT_BYTES: u32 = 32 << 10;

pub fn set_socket_options(socket: &TcpStream) -> io::Result<()> {
    let options = SockRef::from(socket);
    if options.tcp_congestion().is_ok_and(|name| name.starts_with(b"bbr")) {
        // Some sandboxes lack the option, and lose only speed.
        let _ = options.set_tcp_notsent_lowat(UNSENT_BYTES);
    }
    socket.set_nodelay(true)
}
