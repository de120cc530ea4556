//! A view of a store whose writes stay in memory, so that a dry run can do just what a real one does.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use bytes::Bytes;

use super::{Backend, Condition, Listing, Object, Part, Store, Upload, Version};
use crate::base::{Error, Result, Timestamp, lock};
use crate::format::is_segment;

struct DryRun {
    real: Arc<dyn Backend>,
    /// The objects that the dry run has written. Segments are kept as empty, since they can be
    /// huge.
    written: Mutex<BTreeMap<String, (Bytes, Version)>>,
}

impl Store {
    /// A store that reads from this one and keeps its writes in memory. It has no other writer, so
    /// it treats every condition as met.
    pub fn dry_run(&self) -> Self {
        let backend = Arc::new(DryRun { real: self.backend.clone(), written: Mutex::default() });
        Self { backend, local_root: None, is_dry_run: true, ..self.clone() }
    }

    pub fn is_dry_run(&self) -> bool {
        self.is_dry_run
    }
}

#[async_trait]
impl Backend for DryRun {
    async fn get(&self, key: &str, limit: u64) -> Result<(Bytes, Version)> {
        let written = lock(&self.written).get(key).cloned();
        match written {
            Some(found) => Ok(found),
            None => self.real.get(key, limit).await,
        }
    }

    async fn get_range(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        self.real.get_range(key, range).await
    }

    async fn put(&self, key: &str, data: Vec<Bytes>, _: Condition) -> Result<Version> {
        let bytes = Bytes::from(if is_segment(key) { Vec::new() } else { data.concat() });
        let e_tag = Some(crc_fast::crc64_nvme(&bytes).to_string());
        let version = Version { e_tag, generation: None };
        lock(&self.written).insert(key.to_owned(), (bytes, version.clone()));
        Ok(version)
    }

    async fn list(&self, prefix: &str) -> Result<Listing> {
        let mut listing = self.real.list(prefix).await?;
        for (key, (bytes, _)) in lock(&self.written).iter() {
            let (directory, name) = key.rsplit_once('/').unwrap_or(("", key));
            if directory == prefix {
                let len = bytes.len() as u64;
                listing.objects.push(Object { name: name.into(), len, modified: Timestamp::NONE });
            }
        }
        Ok(listing)
    }

    async fn delete(&self, _: &str) -> Result<()> {
        Err(Error::refused("a dry run deletes nothing"))
    }

    async fn begin_upload(&self, _: &str) -> Result<String> {
        Ok(String::new())
    }

    async fn put_part(&self, _: &Upload, _: Part) -> Result<String> {
        Ok(String::new())
    }

    async fn complete_upload(&self, upload: &Upload, _: Vec<String>) -> Result<()> {
        self.put(&upload.key, Vec::new(), Condition::Always).await.map(drop)
    }

    async fn abort_upload(&self, _: &Upload) -> Result<()> {
        Ok(())
    }
}
