//! What `object_store` does with nothing on top: the limits that the product is held against.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use crc_fast::{CrcAlgorithm, Digest, checksum_combine, crc32_iscsi};
use futures::{StreamExt, TryStreamExt, stream};
use object_store::aws::AmazonS3;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use tokio::runtime::Runtime;
use tokio::sync::Semaphore;
use tokio::task::{JoinSet, block_in_place};

use crate::settings::MIB;

const PART_SIZE: u64 = 16 * MIB;
pub const RANGE_LEN: u64 = 8 * MIB;
const AT_ONCE: usize = 4;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().expect("a runtime"));

/// The length and CRC-32C of each file or object, sorted, since each contestant has its own names.
#[derive(Debug, PartialEq, Eq)]
pub struct Checksums(Vec<(u64, u64)>);

impl Checksums {
    fn sorted(mut all: Vec<(u64, u64)>) -> Self {
        all.sort_unstable();
        Self(all)
    }

    pub fn of_files(files: &[PathBuf]) -> Self {
        let all = files.iter().map(|path| {
            let mut crc = Digest::new(CrcAlgorithm::Crc32Iscsi);
            let len = std::io::copy(&mut File::open(path).expect("a segment"), &mut crc);
            (len.expect("a read"), crc.finalize())
        });
        Self::sorted(all.collect())
    }

    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|&(len, _)| len).sum()
    }
}

pub fn list(client: &AmazonS3) -> Vec<ObjectMeta> {
    RUNTIME.block_on(client.list(None).try_collect()).expect("a listing")
}

pub fn segments(client: &AmazonS3) -> Vec<ObjectMeta> {
    list(client).into_iter().filter(|object| object.location.as_ref().contains(".log")).collect()
}

/// Several files share the parts in flight, so that none idles while an upload begins or ends.
pub fn upload(client: &AmazonS3, files: &[PathBuf]) {
    let permits = Arc::new(Semaphore::new(AT_ONCE));
    let uploads = stream::iter(files.iter().enumerate()).map(|(nth, path)| {
        tokio::spawn(upload_file(
            client.clone(),
            format!("{nth}.log"),
            path.clone(),
            permits.clone(),
        ))
    });
    RUNTIME.block_on(uploads.buffer_unordered(AT_ONCE).try_collect::<()>()).expect("uploads");
}

async fn upload_file(client: AmazonS3, key: String, path: PathBuf, permits: Arc<Semaphore>) {
    let file = File::open(path).expect("a segment");
    let mut upload = client.put_multipart(&key.into()).await.expect("a new upload");
    let mut parts = JoinSet::new();
    loop {
        let mut part = Vec::with_capacity(PART_SIZE as usize);
        if block_in_place(|| (&file).take(PART_SIZE).read_to_end(&mut part)).expect("a read") == 0 {
            break;
        }
        let permit = permits.clone().acquire_owned().await;
        let put = upload.put_part(part.into());
        parts.spawn(async move { put.await.map(|()| drop(permit)).expect("a stored part") });
    }
    parts.join_all().await;
    upload.complete().await.expect("a complete upload");
}

/// Ranged GETs with their bodies collected and checksummed, as the consumer's replies are.
pub fn download(client: &AmazonS3, objects: &[ObjectMeta]) -> Checksums {
    let ranges = objects.iter().enumerate().flat_map(|(nth, object)| {
        let starts = (0..object.size).step_by(RANGE_LEN as usize);
        starts.map(move |start| (nth, start..object.size.min(start + RANGE_LEN)))
    });
    let gets = stream::iter(ranges).map(|(nth, range)| {
        let client = client.clone();
        let key = objects[nth].location.clone();
        tokio::spawn(async move {
            let body = client.get_range(&key, range.clone()).await.expect("a range");
            (nth, range.start, body.len() as u64, crc32_iscsi(&body))
        })
    });
    let mut ranges: Vec<_> =
        RUNTIME.block_on(gets.buffer_unordered(AT_ONCE).try_collect()).expect("downloads");
    ranges.sort_unstable();
    let mut all = vec![(0, 0); objects.len()];
    for (nth, _, len, crc) in ranges {
        let (so_far, sum) = all[nth];
        all[nth] = (so_far + len, checksum_combine(CrcAlgorithm::Crc32Iscsi, sum, crc.into(), len));
    }
    Checksums::sorted(all)
}
