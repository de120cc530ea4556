//! What an operator sees: metrics, health and the status page. Other modules record through the
//! `metrics` facade.

mod client;
mod cluster_status;
mod http;
mod lag;
mod page;
mod series;
mod state;
mod status;

pub use client::{fetch_status, request_reread};
pub use http::start;
pub use state::AdminState;
pub use status::{OffsetLocation, Status, StatusRow};
