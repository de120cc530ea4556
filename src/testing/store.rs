//! A store in memory. Each client has its own faults, before or after a call takes effect.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::time::{Instant, sleep};

use crate::archive::{Archive, MasterKeys};
use crate::base::{Error, ErrorKind, Result, System, Timestamp, lock};
use crate::format::is_segment;
use crate::store::{Backend, Condition, Deadlines, Listing, Object, Part, Store, Upload, Version};

/// One request that a client made of the store.
#[derive(Clone, Debug)]
pub struct Call {
    /// The clients of a bucket are numbered from 1.
    pub client: usize,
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

    pub fn is_on_segment(&self) -> bool {
        is_segment(&self.key)
    }

    pub fn writes_records(&self) -> bool {
        self.operation.starts_with("put") && self.is_on_segment()
    }
}

/// What happens to one call.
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

/// Everything in the bucket, and a record of what was done to it.
#[derive(Default)]
pub struct BucketContents {
    pub objects: BTreeMap<String, Bytes>,
    /// Unfinished multipart uploads: for each key, the parts by index.
    pub uploads: BTreeMap<String, BTreeMap<usize, Bytes>>,
    pub calls: Vec<Call>,
    clients: usize,
    /// The key and bytes of every manifest that was stored, in order.
    pub manifests: Vec<(String, Bytes)>,
    pub deleted: BTreeMap<String, DeletedObject>,
    /// Models a store that applies a conditional write whether or not the condition holds.
    pub ignores_conditions: bool,
    /// Models a store that checks a write's condition on arrival, and not when the write applies.
    pub checks_conditions_on_arrival: bool,
    /// The URL that clients take it to have, if not `memory://`.
    pub url: Option<&'static str>,
    /// What `Bucket::open` gives each process.
    pub master_keys: Option<MasterKeys>,
}

pub struct DeletedObject {
    bytes: Bytes,
    /// The copy of its partition's manifest at the time of the deletion.
    pub manifest_copy: Option<Bytes>,
}

impl BucketContents {
    fn object(&self, key: &str, reads_deleted: bool) -> Option<&Bytes> {
        let deleted = self.deleted.get(key).filter(|_| reads_deleted);
        self.objects.get(key).or(deleted.map(|object| &object.bytes))
    }
}

/// A handle to one bucket in memory. Clones share the contents.
#[derive(Clone, Default)]
pub struct Bucket(Arc<Mutex<BucketContents>>);

impl Bucket {
    pub fn contents(&self) -> MutexGuard<'_, BucketContents> {
        lock(&self.0)
    }

    /// A new client of this bucket. `faults` decides what happens to each of its calls.
    pub fn store(&self, faults: impl Fn(&Call) -> Fault + Send + Sync + 'static) -> Store {
        self.client(Box::new(faults), false)
    }

    fn client(&self, faults: Faults, reads_deleted: bool) -> Store {
        let mut contents = self.contents();
        contents.clients += 1;
        let number = contents.clients;
        let client = FaultyClient { number, bucket: self.clone(), faults, reads_deleted };
        Store::new(Arc::new(client), contents.url.unwrap_or("memory://"), Deadlines::default())
    }

    /// An archive with empty caches, on a client that has no faults.
    pub fn archive(&self) -> Archive {
        self.open(self.store(|_| Fault::None), System::real(), 64 << 20)
    }

    /// Like `Archive::new`, with the bucket's master key if it has one.
    pub fn open(&self, store: Store, system: System, cache_bytes: u64) -> Archive {
        let mut archive = Archive::new(store, system, cache_bytes);
        archive.master_keys = self.contents().master_keys.clone();
        archive
    }

    /// Can read any past revision of a manifest, because deleted objects stay readable.
    pub fn archive_with_deleted_objects(&self) -> Archive {
        self.open(self.client(Box::new(|_| Fault::None), true), System::real(), 64 << 20)
    }

    /// Whether any object holds these bytes, as they are or compressed.
    pub fn holds(&self, needle: &[u8]) -> bool {
        let holds = |bytes: &[u8]| bytes.windows(needle.len()).any(|window| window == needle);
        let mut objects = self.contents().objects.clone().into_values();
        objects.any(|bytes| holds(&bytes) || zstd::decode_all(&*bytes).is_ok_and(|it| holds(&it)))
    }

    /// Returns the calls made so far, and forgets them.
    pub fn take_calls(&self) -> Vec<Call> {
        std::mem::take(&mut self.contents().calls)
    }

    /// The keys that end in `suffix`, sorted.
    pub fn keys(&self, suffix: &str) -> Vec<String> {
        self.contents().objects.keys().filter(|key| key.ends_with(suffix)).cloned().collect()
    }

    /// The keys of the segments' objects, in any format, sorted.
    pub fn segments(&self) -> Vec<String> {
        self.contents().objects.keys().filter(|key| is_segment(key)).cloned().collect()
    }

    /// Changes an object's bytes in place, without recording a call.
    pub fn edit(&self, key: &str, change: impl FnOnce(&mut Vec<u8>)) {
        let objects = &mut self.contents().objects;
        let mut bytes = objects[key].to_vec();
        change(&mut bytes);
        objects.insert(key.to_owned(), bytes.into());
    }
}

type Faults = Box<dyn Fn(&Call) -> Fault + Send + Sync>;

struct FaultyClient {
    number: usize,
    bucket: Bucket,
    faults: Faults,
    reads_deleted: bool,
}

impl FaultyClient {
    /// Records the call, and runs `apply` on the contents as far as its fault allows.
    async fn call<T: Send>(
        &self,
        operation: &'static str,
        key: &str,
        len: u64,
        apply: impl FnOnce(&mut BucketContents, &str) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let client = self.number;
        let call = Call { client, operation, key: key.to_owned(), len, at: Instant::now() };
        self.bucket.contents().calls.push(call.clone());
        let fault = (self.faults)(&call);
        let bucket = self.bucket.clone();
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

fn or_missing<T>(value: Option<T>) -> Result<T> {
    value.ok_or_else(|| Error::new(ErrorKind::Missing, "it does not exist"))
}

#[async_trait]
impl Backend for FaultyClient {
    async fn get(&self, key: &str, _: u64) -> Result<(Bytes, Version)> {
        let reads_deleted = self.reads_deleted;
        self.call("get", key, 0, move |contents, key| {
            or_missing(
                contents.object(key, reads_deleted).map(|bytes| (bytes.clone(), version(bytes))),
            )
        })
        .await
    }

    async fn get_range(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        let slice = move |bytes: &Bytes| {
            bytes.slice(bytes.len().min(range.start as usize)..bytes.len().min(range.end as usize))
        };
        let reads_deleted = self.reads_deleted;
        self.call("get", key, range.end - range.start, move |contents, key| {
            or_missing(contents.object(key, reads_deleted).map(slice))
        })
        .await
    }

    async fn put(&self, key: &str, data: Vec<Bytes>, condition: Condition) -> Result<Version> {
        let bytes = Bytes::from(data.concat());
        let satisfied_condition = |contents: &BucketContents, key: &str| {
            contents
                .objects
                .get(key)
                .map_or(Condition::Absent, |old| Condition::Unchanged(version(old)))
        };
        let on_arrival = Some(self.bucket.contents())
            .filter(|contents| contents.checks_conditions_on_arrival)
            .map(|contents| satisfied_condition(&contents, key));
        self.call("put", key, bytes.len() as u64, move |contents, key| {
            let current = on_arrival.unwrap_or_else(|| satisfied_condition(contents, key));
            if condition != Condition::Always
                && condition != current
                && !contents.ignores_conditions
            {
                return Err(Error::new(ErrorKind::Conflict, "another writer changed it first"));
            }
            contents
                .manifests
                .extend(key.ends_with("manifest.json").then(|| (key.to_owned(), bytes.clone())));
            contents.objects.insert(key.to_owned(), bytes.clone());
            Ok(version(&bytes))
        })
        .await
    }

    async fn list(&self, prefix: &str) -> Result<Listing> {
        self.call("list", prefix, 0, |contents, prefix| {
            let prefix = if prefix.is_empty() { String::new() } else { format!("{prefix}/") };
            let mut directories = BTreeSet::new();
            let mut objects = Vec::new();
            for (name, bytes) in contents
                .objects
                .iter()
                .filter_map(|(key, bytes)| Some((key.strip_prefix(&prefix)?, bytes)))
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
        self.call("delete", key, 0, |contents, key| {
            let bytes = or_missing(contents.objects.remove(key))?;
            let manifest_copy = key
                .rsplit_once('/')
                .and_then(|(dir, _)| contents.objects.get(&format!("=topics/{dir}/manifest-copy")));
            let deleted = DeletedObject { bytes, manifest_copy: manifest_copy.cloned() };
            contents.deleted.insert(key.to_owned(), deleted);
            Ok(())
        })
        .await
    }

    async fn begin_upload(&self, key: &str) -> Result<String> {
        self.call("begin_upload", key, 0, |contents, key| {
            contents.uploads.insert(key.to_owned(), BTreeMap::new());
            Ok(key.to_owned())
        })
        .await
    }

    async fn put_part(&self, upload: &Upload, part: Part) -> Result<String> {
        let bytes = Bytes::from(part.data.concat());
        self.call("put_part", &upload.key, bytes.len() as u64, move |contents, key| {
            or_missing(contents.uploads.get_mut(key))?.insert(part.index, bytes);
            Ok(part.index.to_string())
        })
        .await
    }

    async fn complete_upload(&self, upload: &Upload, receipts: Vec<String>) -> Result<()> {
        self.call("complete_upload", &upload.key, 0, move |contents, key| {
            let parts = or_missing(contents.uploads.remove(key))?;
            assert_eq!(parts.keys().map(usize::to_string).collect::<Vec<_>>(), receipts);
            contents
                .objects
                .insert(key.to_owned(), parts.into_values().collect::<Vec<_>>().concat().into());
            Ok(())
        })
        .await
    }

    async fn abort_upload(&self, upload: &Upload) -> Result<()> {
        self.call("abort_upload", &upload.key, 0, |contents, key| {
            or_missing(contents.uploads.remove(key)).map(drop)
        })
        .await
    }
}
