//! Reading a segment: `download` gets chunks from the store, and `open_segment` shares those
//! downloads between readers through the cache.

pub mod download;
pub mod index;
pub mod object;
pub mod open_segment;
