//! Reads a segment's index: from the end of its object, or for format 1 from an object of its own.

use std::sync::Arc;

use crate::archive::bucket::MAX_METADATA_LEN;
use crate::archive::codec::{Form, PIECE_HEADER_LEN, Piece, PieceDecoder};
use crate::archive::partition::{mismatched_object, missing_object};
use crate::archive::{Archive, ObjectName, Partition, Segment, SegmentIndex, StoredSegment};
use crate::base::{Error, ErrorKind, Freshness, IfPresent, Result};
use crate::format::SegmentFormat;

/// The extension of a format 1 segment's index.
pub const INDEXES: &str = "indexes";

/// The index of a segment that no manifest lists, and what its entry would say of its object.
pub struct FoundIndex {
    pub index: SegmentIndex,
    pub stored: Option<StoredSegment>,
}

fn unless_damaged<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::Damaged => Ok(None),
        other => other.if_present(),
    }
}

impl Partition {
    pub async fn index(&self, segment: &Segment) -> Result<Arc<SegmentIndex>> {
        let key = self.index_key(segment);
        let load = || {
            let archive = self.archive.clone();
            let key = key.clone();
            let segment = segment.clone();
            async move { archive.read_listed_index(&key, &segment).await.map(Arc::new) }
        };
        self.archive.caches.indexes.get(key.clone(), Freshness::IMMUTABLE, load).await
    }

    fn index_key(&self, segment: &Segment) -> String {
        match segment.format() {
            SegmentFormat::One => self.key(&segment.name, INDEXES),
            _ => self.segment_key(segment),
        }
    }

    /// Like `index`, but bypasses the cache. Returns `None` if the index is absent or damaged.
    pub async fn examine_index(&self, segment: &Segment) -> Result<Option<SegmentIndex>> {
        unless_damaged(self.archive.read_listed_index(&self.index_key(segment), segment).await)
    }

    /// Reads the index of an unlisted segment, whose object has `len` bytes. Returns `None` if the
    /// index is absent or damaged.
    pub async fn find_index(
        &self,
        name: &ObjectName,
        format: SegmentFormat,
        len: u64,
    ) -> Result<Option<FoundIndex>> {
        let find = async {
            if format == SegmentFormat::One {
                let index = self.archive.read_index(&self.key(name, INDEXES), None).await?;
                return Ok(FoundIndex { index, stored: None });
            }
            let key = self.key(name, format.extension());
            let stored = Some(self.archive.read_last_header(&key, format, len).await?);
            Ok(FoundIndex { index: self.archive.read_index(&key, stored).await?, stored })
        };
        unless_damaged(find.await)
    }
}

impl Archive {
    async fn read_last_header(
        &self,
        key: &str,
        format: SegmentFormat,
        len: u64,
    ) -> Result<StoredSegment> {
        let start = len.checked_sub(PIECE_HEADER_LEN as u64).ok_or_else(mismatched_object)?;
        let header = self.store.get_range(key, start..len).await?;
        let piece = Piece::parse(&header).map_err(|error| self.error_at(key, error))?;
        let stored = StoredSegment::ending_with(&piece);
        let is_encrypted = format == SegmentFormat::Encrypted;
        let fits = stored.bytes == len && stored.key.is_some() == is_encrypted;
        fits.then_some(stored).ok_or_else(mismatched_object)
    }

    async fn read_listed_index(&self, key: &str, segment: &Segment) -> Result<SegmentIndex> {
        let index = self.read_index(key, segment.stored).await?;
        let fits = index.log_len() == segment.bytes;
        fits.then_some(index).ok_or_else(|| self.error_at(key, mismatched_object()))
    }

    async fn read_index(&self, key: &str, stored: Option<StoredSegment>) -> Result<SegmentIndex> {
        let located = |error| self.error_at(key, error);
        let cipher = self.cipher(key, stored.and_then(|stored| stored.key)).await?;
        let read = match stored {
            None => self.store.get(key, MAX_METADATA_LEN).await.map(|(bytes, _)| bytes),
            Some(stored)
                if (1..=stored.bytes.min(MAX_METADATA_LEN)).contains(&stored.index_bytes) =>
            {
                self.store.get_range(key, stored.index_range()).await
            }
            Some(_) => Err(located(mismatched_object())),
        };
        let mut bytes = read.if_present()?.ok_or_else(|| located(missing_object()))?;
        let in_index =
            |error: Error| located(if stored.is_some() { error.at("its index") } else { error });
        if stored.is_some() {
            let piece = Piece::parse(&bytes).map_err(in_index)?;
            if piece.form != Form::Index || Some(StoredSegment::ending_with(&piece)) != stored {
                return Err(located(mismatched_object()));
            }
            let decoded = PieceDecoder::with_bytes(piece, &bytes).finish(cipher.as_ref());
            bytes = decoded.map_err(|cause| in_index(Error::damaged(cause)))?;
        }
        let index = SegmentIndex::decode(&bytes).map_err(in_index)?;
        index.fits(stored).then_some(index).ok_or_else(|| located(mismatched_object()))
    }
}
