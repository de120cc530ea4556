//! `frostline dump`, with the field names of Kafka's `kafka-dump-log.sh`.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use serde_json::{Value, json};

use super::output::{print_line, printable};
use crate::app::{open_archive_at, open_store};
use crate::archive::{ChunkCache, ChunkRecovery, Recovered, SegmentKeys, StoredObject};
use crate::base::words::count;
use crate::base::{Error, IoContext, JsonBytes, Position, ReadAt, Result, blocking};
use crate::config::Config;
use crate::format::{Batch, BatchHeader, Malformed, MarkerType, Offset, Record, SegmentFormat};
use crate::log::{BatchReader, ReadStep};
use crate::store::StoreUrl;

const MAX_LISTED_FAULTS: usize = 100;

#[derive(clap::Args)]
pub struct Arguments {
    /// A broker's .log file, or the file or URL of an archived segment
    #[arg(value_name = "FILE|URL")]
    segment: String,
    /// Print each record too
    #[arg(long)]
    records: bool,
    /// Print one JSON object for each batch, one on each line
    #[arg(long)]
    json: bool,
}

impl Arguments {
    pub async fn run(self, config: &Config) -> Result<()> {
        let path = Path::new(&self.segment);
        if path.extension().is_some_and(|end| {
            ["index", "timeindex", "txnindex", "indexes", "json", "page", "snapshot"]
                .iter()
                .any(|other| end == *other)
        }) {
            return Err(Error::usage("dump reads .log, .log.zst and .log.enc files and objects")
                .at(&self.segment));
        }
        let file: Arc<dyn ReadAt> =
            match self.segment.rsplit_once('/').filter(|_| self.segment.contains("://")) {
                Some((parent, name)) => {
                    let store = open_store(&parent.parse::<StoreUrl>()?, &config.storage()?)?;
                    StoredObject::open(store, name.to_owned())
                }
                None => Arc::new(blocking(|| File::open(path)).doing("open", path)?),
            };
        let mut faults = Faults::default();
        match SegmentFormat::of_name(&self.segment) {
            None | Some(SegmentFormat::One) => {
                blocking(|| self.dump(file, Position(0), &mut faults))?
            }
            Some(format) => {
                let keys = match format {
                    SegmentFormat::Encrypted => self.keys(config).await?,
                    _ => None,
                };
                blocking(|| self.dump_chunks(ChunkRecovery::new(file, keys), &mut faults))?;
            }
        }
        faults.into_result().map_err(|error| error.at(&self.segment))
    }

    /// The keys of the archive that the segment lies in. They open it only in its own place there.
    async fn keys(&self, config: &Config) -> Result<Option<SegmentKeys>> {
        let url = match self.segment.contains("://") {
            true => self.segment.clone(),
            false => StoreUrl::File(
                blocking(|| Path::new(&self.segment).canonicalize())
                    .doing("open", Path::new(&self.segment))?,
            )
            .to_string(),
        };
        // A segment's key is its topic, topic id, partition and name.
        let split = url.rmatch_indices('/').nth(3).map(|(at, _)| (&url[..at], &url[at + 1..]));
        let (root, key) = split.unwrap_or_default();
        let remedy = "dump an encrypted segment where it lies in its archive";
        let root = root.parse::<StoreUrl>().map_err(|_| Error::usage(remedy).at(&self.segment))?;
        let archive = open_archive_at(&root, config, ChunkCache::in_memory(0))?;
        if !archive.exists().await? {
            return Err(Error::usage(remedy).at(&self.segment));
        }
        archive.keys_for(key).await
    }

    fn dump_chunks(&self, mut chunks: ChunkRecovery, faults: &mut Faults) -> Result<()> {
        while let Some(found) = chunks.next().map_err(|error| error.at(&self.segment))? {
            match found {
                Recovered::Chunk(position, bytes) => {
                    self.dump(Arc::new(bytes), position, faults)?
                }
                Recovered::Damage(stored) if stored.is_empty() => {
                    faults.add(format!("it is cut short at byte {}", stored.start))
                }
                Recovered::Damage(stored) => faults.add(format!(
                    "the {} from byte {} are unusable",
                    count(stored.end - stored.start, "byte"),
                    stored.start
                )),
                Recovered::Index { is_sound: true, .. } => {}
                Recovered::Index { .. } => faults.add("its index is unusable".to_owned()),
            }
        }
        Ok(())
    }

    /// Prints the batches in `bytes`, which begin at `start` of Kafka's file.
    fn dump(&self, bytes: Arc<dyn ReadAt>, start: Position, faults: &mut Faults) -> Result<()> {
        let mut reader = BatchReader::new(bytes, Position(0), Offset::ZERO);
        loop {
            let position = start + reader.cursor().0.0;
            match reader.step().doing("read", Path::new(&self.segment))? {
                ReadStep::End => return Ok(()),
                ReadStep::Bad(bad) => faults.add(bad.to_string()),
                ReadStep::Good(batch) => match self.render(&batch, position) {
                    Ok(text) => print_line(text)?,
                    Err(cause) => {
                        faults.add(format!("the batch at byte {position} is unreadable: {cause}"))
                    }
                },
            }
        }
    }

    fn render(&self, batch: &Batch, position: Position) -> Result<String, Malformed> {
        let fields = batch_fields(&batch.header, position)?;
        let mut records = Vec::new();
        if self.records {
            let marker = batch.marker()?;
            for record in batch.records()? {
                records.push(record_fields(&batch.header, &record?, marker, self.json));
            }
        }
        if self.json {
            let records =
                self.records.then(|| ("records", records.into_iter().map(json_object).collect()));
            return Ok(json_object(fields.into_iter().chain(records).collect()).to_string());
        }
        let lines = std::iter::once(text_line(fields))
            .chain(records.into_iter().map(|r| format!("| {}", text_line(r))));
        Ok(lines.collect::<Vec<_>>().join("\n"))
    }
}

#[derive(Default)]
struct Faults {
    listed: Vec<String>,
    count: u64,
}

impl Faults {
    fn add(&mut self, fault: String) {
        self.count += 1;
        self.listed.extend((self.listed.len() < MAX_LISTED_FAULTS).then_some(fault));
    }

    fn into_result(self) -> Result<()> {
        match self.count {
            0 => Ok(()),
            found => Err(Error::damaged(format_args!(
                "{}:\n{}",
                count(found, "fault"),
                self.listed.join("\n")
            ))),
        }
    }
}

type Fields = Vec<(&'static str, Value)>;

fn json_object(fields: Fields) -> Value {
    Value::Object(fields.into_iter().map(|(name, value)| (name.to_owned(), value)).collect())
}

fn text_line(fields: Fields) -> String {
    let each =
        fields.into_iter().filter(|(_, value)| !value.is_null()).map(|(name, value)| match value {
            Value::String(text) => format!("{name}: {text}"),
            other => format!("{name}: {other}"),
        });
    each.collect::<Vec<_>>().join(" ")
}

fn time_field(header: &BatchHeader) -> &'static str {
    if header.has(BatchHeader::LOG_APPEND_TIME) { "LogAppendTime" } else { "CreateTime" }
}

/// The producer's sequence number at `offset`, or -1 if the batch has none. It wraps to zero.
fn sequence(header: &BatchHeader, offset: Offset) -> i64 {
    match header.base_sequence {
        ..0 => -1,
        base => (i64::from(base) + (offset - header.base_offset)) % (1 << 31),
    }
}

fn batch_fields(header: &BatchHeader, position: Position) -> Result<Fields, Malformed> {
    Ok(vec![
        ("baseOffset", json!(header.base_offset)),
        ("lastOffset", json!(header.last_offset())),
        ("count", json!(header.count)),
        ("baseSequence", json!(header.base_sequence)),
        ("lastSequence", json!(sequence(header, header.last_offset()))),
        ("producerId", json!(header.producer_id)),
        ("producerEpoch", json!(header.producer_epoch)),
        ("partitionLeaderEpoch", json!(header.leader_epoch)),
        ("isTransactional", json!(header.has(BatchHeader::TRANSACTIONAL))),
        ("isControl", json!(header.has(BatchHeader::CONTROL))),
        (
            "deleteHorizonMs",
            json!(header.has(BatchHeader::DELETE_HORIZON).then_some(header.base_timestamp)),
        ),
        ("position", json!(position)),
        (time_field(header), json!(header.max_timestamp)),
        ("size", json!(header.len)),
        ("magic", json!(2)),
        ("compresscodec", json!(header.codec()?.name())),
        ("crc", json!(header.crc)),
        ("isvalid", json!(true)),
    ])
}

fn record_fields(
    header: &BatchHeader,
    record: &Record,
    marker: Option<MarkerType>,
    as_json: bool,
) -> Fields {
    let size = |bytes: &Option<Bytes>| json!(bytes.as_ref().map_or(-1, |bytes| bytes.len() as i64));
    let show =
        |bytes: &[u8]| if as_json { json!(JsonBytes(bytes)) } else { json!(printable(bytes)) };
    let content = |bytes: &Option<Bytes>| bytes.as_deref().map_or(Value::Null, show);
    let names: Vec<_> = record.headers.iter().map(|(name, _)| printable(name)).collect();
    let mut fields = vec![
        ("offset", json!(record.offset)),
        (time_field(header), json!(record.timestamp)),
        ("keySize", size(&record.key)),
        ("valueSize", size(&record.value)),
        ("sequence", json!(sequence(header, record.offset))),
        match as_json {
            true => (
                "headers",
                record
                    .headers
                    .iter()
                    .map(|(name, value)| json!([show(name), content(value)]))
                    .collect(),
            ),
            false => ("headerKeys", json!(format!("[{}]", names.join(",")))),
        },
    ];
    fields.extend(match marker {
        Some(outcome) => {
            // The value is a 16-bit version and the epoch.
            let epoch = record.value.as_ref().and_then(|value| value.get(2..6)?.try_into().ok());
            let kind = if outcome == MarkerType::Abort { "ABORT" } else { "COMMIT" };
            [
                ("endTxnMarker", json!(kind)),
                ("coordinatorEpoch", json!(epoch.map(i32::from_be_bytes))),
            ]
        }
        None => [("key", content(&record.key)), ("payload", content(&record.value))],
    });
    fields
}
