//! Finds the schema that a record was written with: in a file, or in a registry.

use std::collections::{BTreeSet, HashMap};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use tokio::runtime::Handle;

use super::avro::AvroSchema;
use super::protobuf::ProtobufSchema;
use super::registry::Registry;
use super::{Format, MAX_SCHEMA_LEN, SchemaId};
use crate::base::{Error, IoContext, Result, lock, resolve_path};
use crate::export::DecodeError;

/// Bytes that only happen to begin like Confluent's framing can name any id.
const MAX_SCHEMA_IDS: usize = 10_000;

pub enum Schema {
    Avro(AvroSchema),
    Protobuf(ProtobufSchema),
}

impl Schema {
    pub fn parse(
        format: Format,
        text: &str,
        references: &[(String, String)],
        dir: Option<&Path>,
    ) -> Result<Arc<Self>, String> {
        let text = text.trim_start_matches('\u{feff}');
        // People save a registry's whole reply, which has the schema as a string.
        let reply: serde_json::Value = serde_json::from_str(text).unwrap_or_default();
        let text = reply["schema"].as_str().filter(|_| reply["type"].is_null()).unwrap_or(text);
        let schema = match format {
            Format::Avro => AvroSchema::parse(text, references).map(Self::Avro),
            _ => ProtobufSchema::parse(text, references, dir).map(Self::Protobuf),
        };
        schema.map(Arc::new)
    }
}

/// A schema file, and the id that it stands for. Without an id it stands for any.
#[derive(Clone, Debug)]
pub struct SchemaFile {
    pub id: Option<SchemaId>,
    pub path: PathBuf,
}

impl SchemaFile {
    fn read(&self) -> Result<String> {
        let path = &self.path;
        let mut bytes = Vec::new();
        let file = std::fs::File::open(path).doing("open", path).map_err(Error::usage)?;
        let read = file.take(MAX_SCHEMA_LEN as u64 + 1).read_to_end(&mut bytes);
        let text = match read.doing("read", path).map_err(Error::usage)? {
            ..=MAX_SCHEMA_LEN => {
                String::from_utf8(bytes).map_err(|_| "it is not UTF-8; save it as that")
            }
            _ => Err("it is longer than the 4 MiB that a schema may be"),
        };
        text.map_err(|reason| Error::usage(reason).at(path.display()))
    }
}

pub struct Schemas {
    format: Format,
    registry: Option<Registry>,
    /// An error says why the id has no usable schema.
    by_id: Mutex<HashMap<SchemaId, Result<Arc<Schema>, String>>>,
    pub for_any_id: Option<Arc<Schema>>,
    /// The id of the first record that `for_any_id` has decoded.
    first_id: OnceLock<SchemaId>,
    /// Changes when a file does.
    files_checksum: u64,
}

impl Schemas {
    /// Does blocking file I/O.
    pub fn load(format: Format, files: &[SchemaFile], registry: Option<Registry>) -> Result<Self> {
        let mut schemas = HashMap::new();
        let mut files_checksum = 0;
        for file in files {
            let text = file.read()?;
            files_checksum ^=
                crc_fast::crc64_nvme(format!("{:?}{text}", file.id.map(|id| id.0)).as_bytes());
            let invalid = |reason: String| Error::usage(reason).at(file.path.display());
            let schema = Schema::parse(format, &text, &[], resolve_path(&file.path).parent())
                .map_err(|cause| invalid(format!("it is not a usable {format} schema: {cause}")))?;
            if schemas.insert(file.id, schema).is_some() {
                return Err(invalid("give each schema file its own id, as in 7=FILE".to_owned()));
            }
        }
        let for_any_id = schemas.remove(&None);
        let by_id = schemas.into_iter().filter_map(|(id, it)| Some((id?, Ok(it)))).collect();
        let by_id = Mutex::new(by_id);
        Ok(Self { format, registry, by_id, for_any_id, first_id: OnceLock::new(), files_checksum })
    }

    pub fn identity(&self) -> (u64, bool) {
        (self.files_checksum, self.registry.is_some())
    }

    pub fn missing(&self) -> BTreeSet<SchemaId> {
        lock(&self.by_id).iter().filter(|(_, found)| found.is_err()).map(|(id, _)| *id).collect()
    }

    /// Blocks while it asks the registry. Other callers wait, since most need the same schema.
    pub fn get(&self, id: SchemaId) -> Result<Arc<Schema>, DecodeError> {
        let mut by_id = lock(&self.by_id);
        if let Some(known) = by_id.get(&id) {
            return Ok(known.clone()?);
        }
        let Some(registry) = &self.registry else {
            return self
                .for_any_id
                .clone()
                .ok_or(format!("no file was given for schema {id}").into());
        };
        if by_id.len() >= MAX_SCHEMA_IDS {
            return Err(
                format!("schema {id} is beyond the {MAX_SCHEMA_IDS} that are looked up").into()
            );
        }
        let format = self.format;
        let found =
            match Handle::current().block_on(registry.schema(id)).map_err(DecodeError::Export)? {
                None => Err(format!("the registry has no schema {id}")),
                Some(it) if !it.kind.eq_ignore_ascii_case(&format.to_string()) => {
                    Err(format!("schema {id} is {}, and not {format}", it.kind))
                }
                Some(it) => Schema::parse(format, &it.text, &it.references, None)
                    .map_err(|cause| format!("schema {id} is not usable: {cause}")),
            };
        Ok(by_id.entry(id).or_insert(found).clone()?)
    }

    /// Call it once `schema` has decoded a record of `id`. Avro has no field names or numbers, so
    /// the wrong version of a schema can read a record without an error, and give wrong values.
    pub fn check_is_only_version(&self, schema: &Arc<Schema>, id: SchemaId) -> Result<()> {
        let is_assumed = self.for_any_id.as_ref().is_some_and(|it| Arc::ptr_eq(it, schema));
        match is_assumed.then(|| *self.first_id.get_or_init(|| id)) {
            Some(first) if first != id => Err(Error::usage(format_args!(
                "the records have the schema ids {first} and {id}, and Avro needs the exact schema \
                 of each; give the files as {first}=FILE and {id}=FILE, or use --schema-registry"
            ))),
            _ => Ok(()),
        }
    }
}
