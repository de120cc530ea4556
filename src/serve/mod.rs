//! Serving Kafka clients. `standalone` answers as a one-node cluster, and `proxy` stands in front of
//! a real one. Both read the archive through `tiered`.

pub mod groups;
pub mod proxy;
pub mod standalone;
pub mod tiered;
