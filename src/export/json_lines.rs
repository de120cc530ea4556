//! One JSON object for each record, each on a line of its own.

use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use futures::TryStreamExt;
use serde::Serialize;

use super::{DecodeError, Export, FIELDS, OutputFile, PARALLEL_PARTITIONS, Progress, fields_of};
use crate::base::{IoContext, JsonBytes, Result, Timestamp, blocking, lock};
use crate::format::Record;

/// Partitions take turns at the output, with about this many bytes of whole lines.
const BLOCK_LEN: usize = 256 << 10;

/// Also escapes the control characters that JSON allows, since a terminal may obey them.
pub(super) struct TerminalSafe;

impl serde_json::ser::Formatter for TerminalSafe {
    fn write_string_fragment<W: ?Sized + Write>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        // In UTF-8 they all begin with one of these bytes.
        if !text.bytes().fold(false, |found, byte| found | (byte == 0x7f) | (byte == 0xc2)) {
            return out.write_all(text.as_bytes());
        }
        text.chars().try_for_each(|character| match character.is_control() {
            true => write!(out, "\\u{:04x}", u32::from(character)),
            false => write!(out, "{character}"),
        })
    }
}

/// For numbers and strings, which cannot fail.
pub(super) fn write_plain(value: impl Serialize, out: &mut Vec<u8>) {
    let _ = value.serialize(&mut serde_json::Serializer::with_formatter(out, TerminalSafe));
}

pub(super) fn write_bytes(bytes: Option<&[u8]>, out: &mut Vec<u8>) {
    write_plain(bytes.map(JsonBytes), out);
}

fn write_name(name: &str, suffix: &str, out: &mut Vec<u8>) {
    for part in [",\"", name, suffix, "\":"] {
        out.extend_from_slice(part.as_bytes());
    }
}

impl Export {
    pub async fn to_json_lines(self: &Arc<Self>, output: &OutputFile) -> Result<()> {
        let file = Arc::new(Mutex::new(output.writer()?));
        let write_partition = |export: Arc<Self>, source: Arc<super::Source>| {
            let (file, path) = (file.clone(), output.name().to_owned());
            async move {
                let index = source.history.partition.id.index;
                let topic = export.topic.public_name();
                let start = format!(r#"{{"topic":"{topic}","partition":{index},"offset":"#);
                let mut block = Vec::new();
                let flush = |block: &mut Vec<u8>| {
                    lock(&file).write_all(block).map(|()| block.clear()).doing("write", &path)
                };
                let on_record = |record: &Record| {
                    block.extend_from_slice(start.as_bytes());
                    export.write_line(record, &mut block)?;
                    if block.len() < BLOCK_LEN { Ok(()) } else { flush(&mut block) }
                };
                export.read_selected(&source, &source.offsets, on_record).await?;
                blocking(|| flush(&mut block))
            }
        };
        self.spawn_each(self.plan_all().await?, PARALLEL_PARTITIONS, write_partition)
            .try_collect()
            .await
    }

    /// Writes the line from the offset's value on.
    fn write_line(&self, record: &Record, out: &mut Vec<u8>) -> Result<()> {
        write_plain(record.offset, out);
        write_name("timestamp", "", out);
        write_plain(Some(record.timestamp).filter(|&time| time != Timestamp::NONE), out);
        for ((name, bytes), decoder) in FIELDS.iter().zip(fields_of(record)).zip(&self.decoders) {
            write_name(name, "", out);
            match decoder.as_ref().zip(bytes).map(|(it, bytes)| it.write_json(bytes, out)) {
                None => write_bytes(bytes, out),
                Some(Ok(())) => {}
                Some(Err(DecodeError::Export(error))) => return Err(error),
                Some(Err(DecodeError::Record(reason))) => {
                    Progress::add(&self.progress.undecoded, 1);
                    write_bytes(None, out);
                    write_name(name, "_raw", out);
                    write_bytes(bytes, out);
                    write_name(name, "_error", out);
                    write_plain(reason, out);
                }
            }
        }
        out.extend_from_slice(br#","headers":["#);
        for (nth, (name, value)) in record.headers.iter().enumerate() {
            out.extend_from_slice(if nth == 0 { b"[" } else { b",[" });
            write_bytes(Some(name), out);
            out.push(b',');
            write_bytes(value.as_deref(), out);
            out.push(b']');
        }
        out.extend_from_slice(b"]}\n");
        Progress::add(&self.progress.records, 1);
        Ok(())
    }
}
