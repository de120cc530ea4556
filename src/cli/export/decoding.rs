//! The flags of `frostline export` that turn keys and values into typed data.

use std::convert::Infallible;

use crate::base::{Error, Result, blocking};
use crate::export::decode::{Decoder, Format, Registry, SchemaFile, SchemaId};

#[derive(clap::Args)]
#[group(id = "decoding")]
#[command(next_help_heading = "Decoding")]
pub struct Arguments {
    /// Decode values; Avro and Protobuf are in Confluent's framing
    #[arg(long, value_name = "FORMAT")]
    value_format: Option<Format>,
    /// An .avsc or .proto file; repeat it with ids for several versions
    #[arg(long, value_name = "[ID=]FILE", requires = "value_format", value_parser = schema_file)]
    value_schema: Vec<SchemaFile>,
    /// The message in that .proto file; values then need no framing
    #[arg(long, value_name = "NAME", requires = "value_schema")]
    value_message: Option<String>,
    /// Like --value-format, for keys
    #[arg(long, value_name = "FORMAT")]
    key_format: Option<Format>,
    /// Like --value-schema, for keys
    #[arg(long, value_name = "[ID=]FILE", requires = "key_format", value_parser = schema_file)]
    key_schema: Vec<SchemaFile>,
    /// Like --value-message, for keys
    #[arg(long, value_name = "NAME", requires = "key_schema")]
    key_message: Option<String>,
    /// Where to look up the schemas that no file gives; it may have USER:PASSWORD@
    #[arg(long, value_name = "URL", env = "FROSTLINE_SCHEMA_REGISTRY", hide_env_values = true)]
    schema_registry: Option<String>,
}

fn schema_file(text: &str) -> Result<SchemaFile, Infallible> {
    let with_id = text.split_once('=').and_then(|(id, path)| Some((id.parse().ok()?, path)));
    let (id, path) = with_id.map_or((None, text), |(id, path)| (Some(SchemaId(id)), path));
    Ok(SchemaFile { id, path: path.into() })
}

impl Arguments {
    pub fn decoders(&self) -> Result<[Option<Decoder>; 2]> {
        Ok([
            self.decoder("key", self.key_format, &self.key_schema, &self.key_message)?,
            self.decoder("value", self.value_format, &self.value_schema, &self.value_message)?,
        ])
    }

    fn decoder(
        &self,
        field: &str,
        format: Option<Format>,
        files: &[SchemaFile],
        message: &Option<String>,
    ) -> Result<Option<Decoder>> {
        let Some(format) = format else { return Ok(None) };
        let needs_schema = matches!(format, Format::Avro | Format::Protobuf);
        let uses_registry = needs_schema && files.iter().all(|file| file.id.is_some());
        let registry = self.schema_registry.as_deref().filter(|_| uses_registry);
        match (needs_schema, files.is_empty()) {
            (true, true) if registry.is_none() => Err(Error::usage(format_args!(
                "{format} needs --schema-registry or --{field}-schema"
            ))),
            (false, false) => {
                Err(Error::usage(format_args!("--{field}-schema is only for Avro and Protobuf")))
            }
            _ => blocking(|| {
                let registry = registry.map(Registry::new).transpose()?;
                Decoder::new(format, files, message.as_deref(), registry).map(Some)
            }),
        }
    }
}
