//! The options that every TCP connection gets.

use std::io;

use socket2::SockRef;
use tokio::net::TcpStream;

/// How much may wait in a socket to be sent. It does not limit what is in flight, as a small send
/// buffer would. By default megabytes queue there, which a congestion control that paces, such as
/// BBR, then sends from a timer at twice the CPU time.
const UNSENT_BYTES: u32 = 32 << 10;

pub fn set_socket_options(socket: &TcpStream) -> io::Result<()> {
    // Some sandboxes lack the option, and lose only speed.
    let _ = SockRef::from(socket).set_tcp_notsent_lowat(UNSENT_BYTES);
    socket.set_nodelay(true)
}
