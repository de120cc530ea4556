//! Turns a config into running roles and finished jobs. The command line and the library's API both
//! call in here. Nothing here parses arguments or prints.

pub mod adopt;
pub mod check;
pub mod demo;
mod embedded_roles;
pub mod erase;
pub mod estimate;
#[cfg(feature = "cli")]
pub mod export;
mod known_groups;
pub mod list;
mod node;
mod open;
mod reload;
pub mod repair;
mod roles;
mod server;
mod service;

pub use known_groups::KnownGroups;
pub use node::Node;
pub use open::{
    SMALL_CACHE, lock_data_dir, missing_login_warning, open_archive, open_archive_at, open_client,
    open_cluster, open_cluster_to_evict, open_keys, open_maintainer, open_offloader, open_store,
    require_keys,
};
pub use roles::{OffloadProcess, run_maintainer, run_server};
pub use service::start_service;
