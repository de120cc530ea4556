//! Opening a partition's directory: finish what was interrupted, and check every batch.

use std::fs;
use std::path::Path;

use super::segment::{self, Segment};
use super::state::{LogState, SAVED_STATE_FILE, SavedState};
use crate::base::{
    Disk, Error, IoContext, OsDisk, Position, Reason, Result, create_private_file, sync_dir,
};
use crate::format::names::{self, Stage};
use crate::format::{Offset, TransactionSummary, document};
use crate::log::{BatchReader, ReadStep};

/// Offsets below `durable` are known to have been synced, so damage there is never a torn write.
pub fn recover(dir: &Path, durable: Offset) -> Result<LogState> {
    for name in OsDisk.list(dir).doing("list", dir)? {
        let path = dir.join(&name);
        match names::parse_segment_file(&name) {
            Some((base, Stage::Swap)) => finish_swap(dir, base, &path)?,
            _ if [".cleaned", ".deleted", "index.swap"].iter().any(|end| name.ends_with(end)) => {
                fs::remove_file(&path).doing("remove", &path)?;
            }
            _ => {}
        }
    }
    let path = dir.join(SAVED_STATE_FILE);
    let saved = OsDisk.read(&path)?.map(|(bytes, _)| document::decode::<SavedState>(&bytes));
    let mut saved =
        saved.transpose().map_err(|error| error.at(path.display()))?.unwrap_or_default();
    let mut bases = live_bases(dir)?;
    let durable = durable.max(saved.as_of);
    let last = bases.pop().unwrap_or_default();
    let mut transactions = TransactionSummary::default();
    let mut closed = Vec::<Segment>::new();
    let mut load = |base, closed: &[Segment], torn_from| {
        let mut segment = Segment::open(dir.join(names::segment_file(base, "log")), base)?;
        if let Some(previous) = closed.last().filter(|previous| previous.next_offset > base) {
            return Err(damage_error(previous, "its offsets run into the next segment"));
        }
        scan(&mut segment, torn_from, |batch| {
            if batch.header.base_offset >= saved.as_of {
                saved.producers.note(&batch.header);
            }
            transactions.append(batch).map_err(Error::damaged)
        })?;
        segment.index_files(dir).write();
        Ok(segment)
    };
    for base in bases {
        closed.push(load(base, &closed, Offset::MAX)?);
    }
    let active = load(last, &closed, durable)?;
    if active.next_offset < durable {
        return Err(damage_error(
            &active,
            format_args!("it ends at offset {}, though {durable} was on disk", active.next_offset),
        ));
    }
    active.end().sync()?;
    sync_dir(dir).doing("sync", dir)?;
    Ok(LogState { flushed: active.next_offset, closed, active, saved, transactions, failure: None })
}

/// The base offsets of the `.log` files.
fn live_bases(dir: &Path) -> Result<Vec<Offset>> {
    let listed = OsDisk.list(dir).doing("list", dir)?;
    let files = listed.iter().filter_map(|name| names::parse_segment_file(name));
    Ok(files.filter(|&(_, stage)| stage == Stage::Live).map(|(base, _)| base).collect())
}

fn damage_error(segment: &Segment, fault: impl Reason) -> Error {
    let error = Error::damaged(fault).at(segment.path.display());
    error.remedy("nothing was cut away; put the file back from a copy, or the partition with `frostline restore`")
}

/// Checks and indexes each batch of `segment`. Damage before the offset `torn_from` is an error.
/// Later damage is a torn write: the scan ends there, and the caller truncates the file.
fn scan(
    segment: &mut Segment,
    torn_from: Offset,
    mut on_batch: impl FnMut(&crate::format::Batch) -> Result<()>,
) -> Result<()> {
    let len = segment.file.metadata().doing("read", &segment.path)?.len();
    let mut reader = BatchReader::new(segment.file.clone(), Position(0), segment.base);
    let fault = loop {
        match reader.step().doing("read", &segment.path)? {
            ReadStep::Good(batch) if segment.indexes.can_hold(&batch.header) => {
                on_batch(&batch).map_err(|error| damage_error(segment, error))?;
                segment.note(&batch.header);
            }
            ReadStep::End if segment.len() == len => return Ok(()),
            // The padding of a broker's `log.preallocate`, which the caller cuts away.
            ReadStep::End if segment.next_offset >= torn_from && is_padding(segment)? => {
                return Ok(());
            }
            ReadStep::Bad(bad) => break bad.to_string(),
            _ => break format!("it has no usable batch at byte {}", segment.len()),
        }
    };
    if segment.next_offset < torn_from {
        return Err(damage_error(segment, fault));
    }
    // Keep a copy of the tail. The checkpoint lags, so it could hold acknowledged records after
    // all.
    let copy = segment.path.with_added_extension("torn");
    let mut tail = &*segment.file;
    let kept = std::io::Seek::seek(&mut tail, std::io::SeekFrom::Start(segment.len()))
        .and_then(|_| std::io::copy(&mut tail, &mut create_private_file(&copy)?));
    tracing::warn!(file = %segment.path.display(), bytes = len - segment.len(), %fault, copied = kept.is_ok(), "cut a torn tail");
    Ok(())
}

/// Whether the file has nothing but a hole after the block of its last batch.
fn is_padding(segment: &Segment) -> Result<bool> {
    let stat = crate::base::ReadAt::stat(&*segment.file).doing("read", &segment.path)?;
    Ok(stat.allocated <= segment.len().next_multiple_of(4096) && stat.allocated < stat.len)
}

/// Finishes an interrupted compaction. A `.swap` file is complete, and replaces every segment up to
/// its last offset.
fn finish_swap(dir: &Path, base: Offset, path: &Path) -> Result<()> {
    let mut swap = Segment::open(path.to_owned(), base)?;
    scan(&mut swap, Offset::MAX, |_| Ok(()))?;
    for source in
        live_bases(dir)?.into_iter().filter(|&other| base < other && other < swap.next_offset)
    {
        segment::remove(dir, source)?;
    }
    let target = dir.join(names::segment_file(base, "log"));
    sync_dir(dir).and_then(|()| fs::rename(path, &target)).doing("write", &target)
}
