//! Proves that a store honours conditional writes, which every commit depends on.

use futures::future::join_all;

use super::Archive;
use crate::base::{Error, ErrorKind, Result};
use crate::store::{Condition, Version};

/// Some stores check a condition and write later, which only overlapping writes can show. More
/// writes would overlap less, since the first would finish before the last is sent.
const CONCURRENT_WRITES: usize = 4;
const ROUNDS: usize = 4;
/// Many stores speak S3's API, and on a busy machine a round's writes often fail to overlap. So
/// there the rounds run on this many keys, side by side to keep a start quick.
const S3_KEYS: usize = 5;
/// Long enough for the writes to overlap in the store.
const BODY_LEN: usize = 1 << 10;

impl Archive {
    /// Fails as `Unsupported` if the store does not honour conditional writes.
    pub async fn probe(&self) -> Result<()> {
        let keys = if self.store.url_of("").starts_with("s3:") { S3_KEYS } else { 1 };
        let mut results = join_all((0..keys).map(|_| self.probe_one_key())).await;
        // Proof that the store is unsound counts for more than a failed request.
        results.sort_by_key(|result| {
            !result.as_ref().is_err_and(|it| it.kind() == ErrorKind::Unsupported)
        });
        results.into_iter().collect()
    }

    async fn probe_one_key(&self) -> Result<()> {
        let key = format!("=probe-{}", self.system.token());
        let result = self.try_conditions(&key).await;
        // An uploader's policy may well forbid deletes, and then a few bytes stay behind.
        let _ = self.store.delete(&key).await;
        result
    }

    async fn try_conditions(&self, key: &str) -> Result<()> {
        let put = |text: &'static str, condition| self.store.put(key, vec![text.into()], condition);
        let first = self.race(key, 0, Condition::Absent).await?;
        let mut latest = first.clone();
        for round in 1..ROUNDS {
            latest = self.race(key, round, Condition::Unchanged(latest)).await?;
        }
        for false_condition in [Condition::Absent, Condition::Unchanged(first)] {
            match put("", false_condition).await {
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                Err(error) => return Err(error),
                Ok(_) => return Err(self.unsupported_store("ignores conditional writes")),
            }
        }
        Ok(())
    }

    /// Sends several writes under one condition that holds, and returns the version that won.
    async fn race(&self, key: &str, round: usize, condition: Condition) -> Result<Version> {
        let writes = (0..CONCURRENT_WRITES).map(|writer| {
            let body = vec![(round * CONCURRENT_WRITES + writer) as u8; BODY_LEN];
            self.store.put(key, vec![body.into()], condition.clone())
        });
        let (won, lost): (Vec<_>, Vec<_>) =
            join_all(writes).await.into_iter().partition(Result::is_ok);
        if won.len() > 1 {
            return Err(self.unsupported_store("ignores conditional writes that arrive together"));
        }
        let is_failure = |result: &Result<Version>| {
            result.as_ref().is_err_and(|e| e.kind() != ErrorKind::Conflict)
        };
        if let Some(result) = won.into_iter().next().or(lost.into_iter().find(is_failure)) {
            return result;
        }
        // Every write was refused. One may still have won: when the client retries a write that
        // succeeded, the retry is refused.
        match (self.store.get(key, BODY_LEN as u64).await, condition) {
            (Ok((body, version)), _) if body.first().is_some_and(|&it| usize::from(it) / CONCURRENT_WRITES == round) => {
                Ok(version)
            }
            (Err(error), _) if error.kind() != ErrorKind::Missing => Err(error),
            (_, Condition::Unchanged(_)) => Err(Error::new(
                ErrorKind::Unsupported,
                "the store refuses a write whose If-Match is right; Ceph and some others do so when \
                 the ETag is in quotes, so try storage.unquoted_etags = true",
            )
            .at(self.store.url_of(""))),
            _ => Err(self.unsupported_store("refuses to create an object that does not exist")),
        }
    }

    fn unsupported_store(&self, fault: &str) -> Error {
        let message = format_args!(
            "the store {fault}, so two writers could lose each other's data; use one that honours \
             If-Match and If-None-Match"
        );
        Error::new(ErrorKind::Unsupported, message).at(self.store.url_of(""))
    }
}
