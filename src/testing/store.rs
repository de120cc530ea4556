//! A store in memory. Each client has its own faults, which strike before or after a call applies.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::time::{Instant, sleep};

use crate::archive::Archive;
use crate::base::{Error, ErrorKind, Result, System, Timestamp, lock};
use crate::store::{Backend, Condition, Deadlines, Listing, Object, Part, Store, Upload, Version};

#[derive(Clone, Debug)]
pub struct Call {
    pub operation: &'static str,
    pub key: String,
    /// Bytes sent, or asked for by range.
    pub len: u64,
    pub at: Instant,
}

impl Call {
    pub fn writes_manifest(&self) -> bool {
        self.operation == "put" && self.key.ends_with("manifest.json")
    }

    pub fn writes_records(&self) -> bool {
        self.operation.starts_with("put") && self.key.ends_with(".log")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    None,
    Fail(ErrorKind),
    Delay(Duration),
    /// Never applied, and never answered.
    Silence,
    /// Applied, and then reported as failed.
    LoseReply,
    /// Reported as failed, and applied this much later.
    Late(Duration),
}

#[derive(Default)]
pub struct Contents {
    pub objects: BTreeMap<String, Bytes>,
    pub uploads: BTreeMap<String, BTreeMap<usize, Bytes>>,
    pub calls: Vec<Call>,
    /// Every manifest that was stored, in order.
    pub manifests: Vec<(String, Bytes)>,
    /// Each deleted object, and the manifest's copy that lay beside it then.
    pub attic: BTreeMap<String, (Bytes, Option<Bytes>)>,
    pub ignores_conditions: bool,
    /// It checks a condition when a write arrives, and not when it applies it.
    pub checks_early: bool,
}

impl Contents {
    fn object(&self, key: &str, sees_attic: bool) -> Option<&Bytes> {
        self.objects.get(key).or(self.attic.get(key).filter(|_| sees_attic).map(|(bytes, _)| bytes))
    }
}

#[derive(Clone, Default)]
pub struct Bucket(Arc<Mutex<Contents>>);

impl Bucket {
    pub fn contents(&self) -> MutexGuard<'_, Contents> {
        lock(&self.0)
    }

    pub fn store(&self, faults: impl Fn(&Call) -> Fault + Send + Sync + 'static) -> Store {
        let client = Client { bucket: self.clone(), faults: Box::new(faults), sees_attic: false };
        Store::new(Arc::new(client), "memory://", Deadlines::default())
    }

    pub fn archive(&self) -> Archive {
        Archive::new(self.store(|_| Fault::None), System::real(), 64 << 20)
    }

    /// Can read any revision, because it finds deleted objects too.
    pub fn historian(&self) -> Archive {
        let client =
            Client { bucket: self.clone(), faults: Box::new(|_| Fault::None), sees_attic: true };
        Archive::new(
            Store::new(Arc::new(client), "memory://", Deadlines::default()),
            System::real(),
            64 << 20,
        )
    }

    /// Whether any object holds these bytes.
    pub fn holds(&self, needle: &[u8]) -> bool {
        self.contents()
            .objects
            .values()
            .any(|bytes| bytes.windows(needle.len()).any(|window| window == needle))
    }

    /// The calls since this was last asked.
    pub fn take_calls(&self) -> Vec<Call> {
        std::mem::take(&mut self.contents().calls)
    }

    pub fn keys(&self, suffix: &str) -> Vec<String> {
        self.contents().objects.keys().filter(|key| key.ends_with(suffix)).cloned().collect()
    }

    pub fn edit(&self, key: &str, change: impl FnOnce(&mut Vec<u8>)) {
        let objects = &mut self.contents().objects;
        let mut bytes = objects[key].to_vec();
        change(&mut bytes);
        objects.insert(key.to_owned(), bytes.into());
    }
}

struct Client {
    bucket: Bucket,
    faults: Box<dyn Fn(&Call) -> Fault + Send + Sync>,
    sees_attic: bool,
}

impl Client {
    async fn call<T: Send>(
        &self,
        operation: &'static str,
        key: &str,
        len: u64,
        apply: impl FnOnce(&mut Contents, &str) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let call = Call { operation, key: key.to_owned(), len, at: Instant::now() };
        self.bucket.contents().calls.push(call.clone());
        let (fault, bucket) = ((self.faults)(&call), self.bucket.clone());
        let apply = move || apply(&mut bucket.contents(), &call.key);
        tokio::task::yield_now().await;
        match fault {
            Fault::None => return apply(),
            Fault::Fail(kind) => return Err(Error::new(kind, "injected")),
            Fault::Delay(delay) => {
                sleep(delay).await;
                return apply();
            }
            Fault::Silence => std::future::pending().await,
            Fault::LoseReply => drop(apply()),
            Fault::Late(delay) => drop(tokio::spawn(async move {
                sleep(delay).await;
                drop(apply());
            })),
        }
        Err(Error::unavailable("the reply was lost"))
    }
}

fn version(bytes: &Bytes) -> Version {
    Version { e_tag: Some(crc_fast::crc64_nvme(bytes).to_string()), generation: None }
}

fn found<T>(value: Option<T>) -> Result<T> {
    value.ok_or_else(|| Error::new(ErrorKind::Missing, "it does not exist"))
}

#[async_trait]
impl Backend for Client {
    async fn get(&self, key: &str, _: u64) -> Result<(Bytes, Version)> {
        let sees_attic = self.sees_attic;
        self.call("get", key, 0, move |all, key| {
            found(all.object(key, sees_attic).map(|b| (b.clone(), version(b))))
        })
        .await
    }

    async fn get_range(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        let slice = move |bytes: &Bytes| {
            bytes.slice(bytes.len().min(range.start as usize)..bytes.len().min(range.end as usize))
        };
        let sees_attic = self.sees_attic;
        self.call("get", key, range.end - range.start, move |all, key| {
            found(all.object(key, sees_attic).map(slice))
        })
        .await
    }

    async fn put(&self, key: &str, data: Vec<Bytes>, condition: Condition) -> Result<Version> {
        let bytes = Bytes::from(data.concat());
        let state = |all: &Contents, key: &str| {
            all.objects.get(key).map_or(Condition::Absent, |old| Condition::Unchanged(version(old)))
        };
        let on_arrival =
            Some(self.bucket.contents()).filter(|all| all.checks_early).map(|all| state(&all, key));
        self.call("put", key, bytes.len() as u64, move |all, key| {
            let current = on_arrival.unwrap_or_else(|| state(all, key));
            if condition != Condition::Always && condition != current && !all.ignores_conditions {
                return Err(Error::new(ErrorKind::Conflict, "another writer changed it first"));
            }
            all.manifests
                .extend(key.ends_with("manifest.json").then(|| (key.to_owned(), bytes.clone())));
            all.objects.insert(key.to_owned(), bytes.clone());
            Ok(version(&bytes))
        })
        .await
    }

    async fn list(&self, prefix: &str) -> Result<Listing> {
        self.call("list", prefix, 0, |all, prefix| {
            let prefix = if prefix.is_empty() { String::new() } else { format!("{prefix}/") };
            let (mut directories, mut objects) = (BTreeSet::new(), Vec::new());
            for (name, bytes) in
                all.objects.iter().filter_map(|(key, b)| Some((key.strip_prefix(&prefix)?, b)))
            {
                match name.split_once('/') {
                    Some((directory, _)) => drop(directories.insert(directory.to_owned())),
                    None => objects.push(Object {
                        name: name.into(),
                        len: bytes.len() as u64,
                        modified: Timestamp(0),
                    }),
                }
            }
            Ok(Listing { directories: directories.into_iter().collect(), objects })
        })
        .await
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.call("delete", key, 0, |all, key| {
            let bytes = found(all.objects.remove(key))?;
            let beside = key
                .rsplit_once('/')
                .and_then(|(dir, _)| all.objects.get(&format!("=topics/{dir}/manifest-copy.json")));
            all.attic.insert(key.to_owned(), (bytes, beside.cloned()));
            Ok(())
        })
        .await
    }

    async fn begin_upload(&self, key: &str) -> Result<String> {
        self.call("begin_upload", key, 0, |all, key| {
            all.uploads.insert(key.to_owned(), BTreeMap::new());
            Ok(key.to_owned())
        })
        .await
    }

    async fn put_part(&self, upload: &Upload, part: Part) -> Result<String> {
        let bytes = Bytes::from(part.data.concat());
        self.call("put_part", &upload.key, bytes.len() as u64, move |all, key| {
            found(all.uploads.get_mut(key))?.insert(part.index, bytes);
            Ok(part.index.to_string())
        })
        .await
    }

    async fn complete_upload(&self, upload: &Upload, receipts: Vec<String>) -> Result<()> {
        self.call("complete_upload", &upload.key, 0, move |all, key| {
            let parts = found(all.uploads.remove(key))?;
            assert_eq!(parts.keys().map(usize::to_string).collect::<Vec<_>>(), receipts);
            all.objects
                .insert(key.to_owned(), parts.into_values().collect::<Vec<_>>().concat().into());
            Ok(())
        })
        .await
    }

    async fn abort_upload(&self, upload: &Upload) -> Result<()> {
        self.call("abort_upload", &upload.key, 0, |all, key| {
            found(all.uploads.remove(key)).map(drop)
        })
        .await
    }
}
