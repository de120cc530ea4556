//! Proves that a store honours conditional writes, on which everything else rests.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::Instant;

use super::Archive;
use crate::base::{Error, ErrorKind, Result};
use crate::store::{Condition, Version};

/// Some stores check a condition and write later, which only overlapping writes can show. More
/// rivals overlap less, since the first is done before the last is sent.
const RIVALS: usize = 4;
const ROUNDS: usize = 4;
/// Many stores speak S3's API, and on a busy machine a round's writes often fail to overlap.
const S3_ROUNDS: usize = 20;
/// Further rounds stop after this. A store that makes rivals wait for a lock takes seconds over each.
const EXTRA_ROUNDS_WITHIN: Duration = Duration::from_secs(3);
/// Long enough for the writes to overlap in the store.
const RIVAL_LEN: usize = 1 << 10;

impl Archive {
    pub async fn probe(&self) -> Result<()> {
        let key = format!("=probe-{}", self.system.token());
        let verdict = self.try_conditions(&key).await;
        // An uploader's policy may well forbid deletes, and then a few bytes stay behind.
        let _ = self.store.delete(&key).await;
        verdict
    }

    async fn try_conditions(&self, key: &str) -> Result<()> {
        let put = |text: &'static str, condition| self.store.put(key, vec![text.into()], condition);
        let started = Instant::now();
        let first = self.race(key, 0, Condition::Absent).await?;
        let mut latest = first.clone();
        let rounds = if self.store.url_of("").starts_with("s3:") { S3_ROUNDS } else { ROUNDS };
        for round in 1..rounds {
            if round >= ROUNDS && started.elapsed() > EXTRA_ROUNDS_WITHIN {
                break;
            }
            latest = self.race(key, round, Condition::Unchanged(latest)).await?;
        }
        for broken in [Condition::Absent, Condition::Unchanged(first)] {
            match put("", broken).await {
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                Err(error) => return Err(error),
                Ok(_) => return Err(self.unfit("ignores conditional writes")),
            }
        }
        Ok(())
    }

    /// Sends several writes under one condition that holds, and returns the version that won.
    async fn race(&self, key: &str, round: usize, condition: Condition) -> Result<Version> {
        let writes = (0..RIVALS).map(|rival| {
            let body = vec![(round * RIVALS + rival) as u8; RIVAL_LEN];
            self.store.put(key, vec![body.into()], condition.clone())
        });
        let (won, lost): (Vec<_>, Vec<_>) =
            join_all(writes).await.into_iter().partition(Result::is_ok);
        if won.len() > 1 {
            return Err(self.unfit("ignores conditional writes that arrive together"));
        }
        let is_failure = |result: &Result<Version>| {
            result.as_ref().is_err_and(|e| e.kind() != ErrorKind::Conflict)
        };
        if let Some(result) = won.into_iter().next().or(lost.into_iter().find(is_failure)) {
            return result;
        }
        // A write that the client repeated is refused because of its own first try.
        match (self.store.get(key, RIVAL_LEN as u64).await, condition) {
            (Ok((body, version)), _) if body.first().is_some_and(|&it| usize::from(it) / RIVALS == round) => {
                Ok(version)
            }
            (Err(error), _) if error.kind() != ErrorKind::Missing => Err(error),
            (_, Condition::Unchanged(_)) => Err(Error::new(
                ErrorKind::Unsupported,
                "the store refuses a write whose If-Match is right; Ceph and some others do so when \
                 the ETag is in quotes, so try storage.unquoted_etags = true",
            )
            .at(self.store.url_of(""))),
            _ => Err(self.unfit("refuses to create an object that does not exist")),
        }
    }

    fn unfit(&self, fault: &str) -> Error {
        let message = format_args!(
            "the store {fault}, so two writers could lose each other's data; use one that honours \
             If-Match and If-None-Match"
        );
        Error::new(ErrorKind::Unsupported, message).at(self.store.url_of(""))
    }
}
