//! Checks the records of one Fetch response, as a segment file's are checked. No I/O.

use std::sync::Arc;

use bytes::{Buf, Bytes};

use crate::base::Position;
use crate::format::{Batch, BatchHeader, Malformed, Offset};
use crate::log::{BadBatch, BatchReader, ReadStep};

/// A batch's length counts from the end of its length field.
const LENGTH_END: usize = 12;

/// The usable batches at the start of a response to a fetch of offset `from`, or the damage that it
/// begins with. Whatever is in doubt after them is left to the next fetch, which begins with it.
pub fn check(records: Bytes, from: Offset, high_watermark: Offset) -> Result<Vec<Batch>, BadBatch> {
    let first = BatchHeader::parse(&records).ok().filter(|it| it.next_offset() > from);
    let start = first.map_or(from, |it| it.base_offset.min(from));
    let whole = records.slice(..whole_len(&records));
    let mut reader = BatchReader::new(Arc::new(whole), Position(0), start).closed(true);
    let mut batches = Vec::new();
    let mut bad =
        BadBatch { position: Position(0), offsets: from..Offset::MAX, cause: Malformed::Truncated };
    loop {
        match reader.step() {
            Ok(ReadStep::Good(batch)) if batch.header.next_offset() <= high_watermark => {
                batches.push(batch)
            }
            Ok(ReadStep::Good(_)) => {
                bad.cause = Malformed::invalid("its offsets lie past the high watermark");
                break;
            }
            Ok(ReadStep::Bad(found)) => {
                bad = found;
                break;
            }
            Ok(ReadStep::End) | Err(_) => break,
        }
    }
    // The CRC does not cover the base offset, so a jump in offsets needs a successor to confirm it.
    if let [.., before, last] = &batches[..]
        && last.header.base_offset > before.header.next_offset()
    {
        batches.pop();
    }
    if batches.last().is_some_and(|last| last.header.next_offset() > from) {
        return Ok(batches);
    }
    let own_end = first.map(|it| it.next_offset()).filter(|&end| end <= high_watermark);
    let end = Some(bad.offsets.end).filter(|&end| end <= high_watermark).or(own_end);
    Err(BadBatch { offsets: from..end.unwrap_or(from).max(from + 1), ..bad })
}

/// The length without a last batch that the fetch's size limit has cut short. A broker sends the
/// first batch whole.
fn whole_len(records: &[u8]) -> usize {
    let mut len = 0;
    while let Some(mut length) = records.get(len + 8..len + LENGTH_END) {
        match len.saturating_add(LENGTH_END + length.get_u32() as usize) {
            next if next <= records.len() => len = next,
            _ => break,
        }
    }
    if len == 0 { records.len() } else { len }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::batches::plain;

    fn check_edited(
        bounds: &[(i64, i64)],
        from: i64,
        edit: impl Fn(&mut Vec<u8>),
    ) -> Result<Vec<i64>, (i64, i64)> {
        let mut bytes =
            bounds.iter().flat_map(|&(first, next)| plain(first..next, 0).bytes).collect();
        edit(&mut bytes);
        let checked = check(bytes.into(), Offset(from), Offset(100));
        let bases = checked.map(|all| all.iter().map(|it| it.header.base_offset.0).collect());
        bases.map_err(|bad| (bad.offsets.start.0, bad.offsets.end.0))
    }

    #[test]
    fn only_sound_batches_pass_and_damage_costs_only_its_own_offsets() {
        let three = [(10, 20), (20, 30), (30, 40)];
        let len = plain(10..20, 0).bytes.len();
        assert_eq!(check_edited(&three, 15, |_| {}), Ok(vec![10, 20, 30]));
        for kept in [1, 11, 30, len - 1] {
            assert_eq!(
                check_edited(&three, 10, |it| it.truncate(2 * len + kept)),
                Ok(vec![10, 20])
            );
        }
        assert_eq!(check_edited(&three, 10, |it| it[2 * len - 1] ^= 1), Ok(vec![10]));
        assert_eq!(check_edited(&three, 15, |it| it[len - 1] ^= 1), Err((15, 20)));
        assert_eq!(check_edited(&three[..1], 10, |it| it[len - 1] ^= 1), Err((10, 20)));
        assert_eq!(check_edited(&three[..1], 10, |it| it[2] = 1), Err((10, 11)), "a base offset");
        assert_eq!(check_edited(&three[..1], 10, |it| it.fill(0)), Err((10, 11)));
        assert_eq!(check_edited(&three[..1], 50, |_| {}), Err((50, 51)), "no progress");
        assert_eq!(check_edited(&[(10, 20), (50, 60)], 10, |_| {}), Ok(vec![10]));
        assert_eq!(check_edited(&[(50, 60), (60, 70)], 20, |_| {}), Ok(vec![50, 60]));
    }
}
