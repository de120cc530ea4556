//! What the proxy and Frostline's own listeners share.

pub mod tiered;
