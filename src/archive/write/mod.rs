//! Uploading a segment and its index. Readers see neither until a commit lists the segment.

pub mod indexer;
pub mod object_upload;
pub mod part_buffer;
pub mod segment_writer;
pub mod uploads;
