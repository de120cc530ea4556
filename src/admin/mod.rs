//! What an operator sees: metrics, health and the status page. Other rooms record through the
//! `metrics` facade.

mod board;
mod http;
mod lag;
mod page;
mod series;
mod status;

pub use board::Board;
pub use http::{fetch_status, request_reread, start};
pub use status::Status;
