//! Opens an export's archive and output, and runs it.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use super::open::open_other_store;
use super::{SMALL_CACHE, open_archive, open_keys};
use crate::archive::no_such_topic;
use crate::base::{Error, Result, blocking, resolve_path};
use crate::config::Config;
use crate::export::{Decoder, Export, OutputFile, Selection};
use crate::format::PartitionIndex;
use crate::store::StoreUrl;

const OUTPUT_ENV_PREFIX: &str = "FROSTLINE_OUTPUT_";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub enum OutputFormat {
    Jsonl,
    Parquet,
}

/// A path or a store's URL, as the user wrote it.
#[derive(Clone, Debug)]
pub enum Output {
    Standard,
    Named { url: StoreUrl, ends_with_slash: bool },
}

impl FromStr for Output {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let url = match text {
            "-" => return Ok(Self::Standard),
            "" => return Err(Error::usage("give a path, a URL, or - for standard output")),
            _ if text.contains("://") => text.parse()?,
            _ if text.starts_with("~/") => format!("file://{text}").parse()?,
            _ => StoreUrl::File(PathBuf::from(text)),
        };
        Ok(Self::Named { url, ends_with_slash: text.ends_with('/') })
    }
}

/// A URL that is equal for two spellings of one place, and ends with a slash.
fn canonical(url: &StoreUrl) -> String {
    match url {
        StoreUrl::File(path) => format!("{}/", resolve_path(path).display()),
        _ => format!("{url}/"),
    }
}

impl Output {
    /// Whether it names one Parquet file. Any other name for Parquet is a directory.
    pub fn is_parquet_file(&self) -> bool {
        matches!(self, Self::Named { url, ends_with_slash: false }
            if url.to_string().to_lowercase().ends_with(".parquet"))
    }

    /// Fails if the export could replace a file of the archive or the key store. `topic` is the
    /// name of the directory that it may make.
    fn check_outside_stores(&self, config: &Config, topic: &str) -> Result<()> {
        let Self::Named { url, .. } = self else { return Ok(()) };
        let written = format!("{}{topic}/", canonical(url));
        let key_store = config.keys()?.map(|settings| settings.store);
        let mut stores = [config.store()?].into_iter().chain(&key_store);
        stores.find(|store| written.starts_with(&canonical(store))).map_or(Ok(()), |store| {
            Err(Error::usage(format_args!(
                "--output would write inside {store}; choose another place"
            )))
        })
    }

    fn open_file(&self, config: &Config) -> Result<OutputFile> {
        let Self::Named { url, ends_with_slash } = self else {
            return OutputFile::standard_output();
        };
        let not_a_file = || {
            Error::usage(
                "it is a directory; name a file, or add --format parquet to fill a directory",
            )
            .at(url)
        };
        match url {
            _ if *ends_with_slash => Err(not_a_file()),
            StoreUrl::File(path) if blocking(|| path.is_dir()) => Err(not_a_file()),
            StoreUrl::File(path) => blocking(|| OutputFile::at_path(path)),
            _ => {
                let text = url.to_string();
                let (parent, name) = text.rsplit_once('/').unwrap_or_default();
                let parent = parent.parse().map_err(|_| not_a_file())?;
                let store = open_other_store(&parent, OUTPUT_ENV_PREFIX, config)?;
                blocking(|| OutputFile::in_store(store, name.to_owned()))
            }
        }
    }
}

pub async fn open(
    config: &Config,
    topic: &str,
    partition: Option<PartitionIndex>,
    selection: Selection,
    decoders: [Option<Decoder>; 2],
) -> Result<Arc<Export>> {
    let archive = open_archive(config, SMALL_CACHE)?;
    archive.require().await?;
    let topic = archive.topic(topic).await?.ok_or_else(|| no_such_topic(topic))?;
    let keys = if topic.shredding.is_some() { open_keys(config)? } else { None };
    let progress = Default::default();
    Ok(Arc::new(Export { archive, keys, topic, partition, selection, decoders, progress }))
}

/// For a directory, returns the errors of the partitions that failed while others went on.
pub async fn run(
    export: &Arc<Export>,
    format: OutputFormat,
    output: &Output,
    config: &Config,
) -> Result<Vec<Error>> {
    output.check_outside_stores(config, &export.topic.public_name())?;
    match format {
        OutputFormat::Jsonl => {
            let file = output.open_file(config)?;
            export.to_json_lines(&file).await?;
            file.finish().await.map(|()| Vec::new())
        }
        OutputFormat::Parquet => write_parquet(export, output, config).await,
    }
}

#[cfg(feature = "parquet")]
async fn write_parquet(
    export: &Arc<Export>,
    output: &Output,
    config: &Config,
) -> Result<Vec<Error>> {
    match output {
        Output::Named { url, .. } if !output.is_parquet_file() => {
            if export.selection.latest {
                return Err(Error::usage("--latest writes one file; end --output with .parquet"));
            }
            let path = if let StoreUrl::File(path) = url { Some(path.clone()) } else { None };
            if path.as_ref().is_some_and(|it| blocking(|| it.exists() && !it.is_dir())) {
                return Err(Error::usage(
                    "it is not a directory; for one file, end its name with .parquet",
                )
                .at(url));
            }
            let store = open_other_store(url, OUTPUT_ENV_PREFIX, config)?;
            export.to_parquet_directory(crate::export::OutputDirectory { store, path }).await
        }
        _ => {
            let file = output.open_file(config)?;
            export.to_parquet_file(&file).await?;
            file.finish().await.map(|()| Vec::new())
        }
    }
}

#[cfg(not(feature = "parquet"))]
async fn write_parquet(_: &Arc<Export>, _: &Output, _: &Config) -> Result<Vec<Error>> {
    Err(Error::usage("this build has no Parquet; use one with the `parquet` feature"))
}
