//! One file of a directory, in memory: first as records, and then as Parquet.

use std::io::{self, Write};
use std::path::Path;

use bytes::Bytes;
use crc_fast::{CrcAlgorithm, Digest};

use super::partition::SLICE_BYTES;
use super::state::Checksum;
use crate::base::{Error, Result, Timestamp};
use crate::export::Export;
use crate::export::decode::SeenTypes;
use crate::export::parquet::ParquetWriter;
use crate::export::parquet::rows::Rows;
use crate::format::{Offset, PartitionIndex, Record};

const BLOCK_BYTES: usize = SLICE_BYTES / 512;
/// Several partitions encode at once, so each gets a share of what a single file may take.
const ROW_GROUP_LEN: usize = 8 << 20;

/// Bytes in small pieces. One growing buffer would take up to three times their size. The pieces
/// that a file's records leave are reused for its Parquet.
#[derive(Default)]
struct Blocks {
    full: Vec<Bytes>,
    last: Vec<u8>,
}

impl Blocks {
    fn end_block_if_full(&mut self) {
        if self.last.len() >= BLOCK_BYTES {
            self.full.push(Bytes::copy_from_slice(&self.last));
            self.last.clear();
        }
    }

    fn finish(mut self) -> Vec<Bytes> {
        self.full.push(self.last.into());
        self.full
    }
}

impl Write for Blocks {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = bytes.len().min(BLOCK_BYTES);
        self.last.extend_from_slice(&bytes[..len]);
        self.end_block_if_full();
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Default)]
pub struct FileRecords {
    /// Each record's offset and timestamp, and the length of its contents.
    heads: Vec<(Offset, Timestamp, usize)>,
    /// In Kafka's encoding, which is compact. No record spans two blocks.
    contents: Blocks,
}

impl FileRecords {
    /// Returns how much memory it has added.
    pub fn push(&mut self, record: &Record) -> usize {
        let before = self.contents.last.len();
        record.put_contents(&mut self.contents.last);
        let len = self.contents.last.len() - before;
        self.contents.end_block_if_full();
        self.heads.push((record.offset, record.timestamp, len));
        len + size_of_val(&self.heads[0])
    }

    pub fn checksum(&self, columns: Checksum) -> Checksum {
        let mut digest = Digest::new(CrcAlgorithm::Crc64Nvme);
        digest.update(&columns.0.to_be_bytes());
        for (offset, timestamp, _) in &self.heads {
            digest.update([offset.0.to_be_bytes(), timestamp.0.to_be_bytes()].as_flattened());
        }
        self.contents.full.iter().for_each(|block| digest.update(block));
        digest.update(&self.contents.last);
        Checksum(digest.finalize())
    }

    pub fn into_parquet(
        self,
        export: &Export,
        types: &[SeenTypes; 2],
        index: PartitionIndex,
    ) -> Result<Vec<Bytes>> {
        let mut file = Blocks::default();
        let name = Path::new("Parquet");
        let mut writer = ParquetWriter::new(&mut file, name, export, types, ROW_GROUP_LEN)?;
        let mut rows = Rows::new(export, types, index);
        let mut blocks = self.contents.finish().into_iter();
        let mut contents = Bytes::new();
        for (offset, timestamp, len) in self.heads {
            if contents.is_empty() {
                contents = blocks.next().unwrap_or_default();
            }
            let record = Record::from_contents(offset, timestamp, contents.split_to(len));
            let batch = rows.push(&record.map_err(Error::internal)?)?;
            batch.map_or(Ok(()), |batch| writer.write(&batch))?;
        }
        writer.write(&rows.take()?)?;
        writer.finish()?;
        drop(writer);
        Ok(file.finish())
    }
}
