//! Sends one object to the store: in parts that go in parallel, or with a single PUT if it is small.

use std::sync::Arc;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::task::{JoinError, JoinSet};

use super::uploads::{OpenUpload, Uploads};
use crate::base::{Position, Result};
use crate::store::{Part, len_of};

/// Ends once the store has the whole object. Dropping it abandons the upload.
pub type Completion = BoxFuture<'static, Result<()>>;

pub struct ObjectUpload {
    uploads: Arc<Uploads>,
    pub key: String,
    sent: Position,
    // Declared before `upload`, so that a drop stops the parts before it abandons the upload.
    parts: JoinSet<Result<(usize, String)>>,
    /// What the store returned for each part, which it needs to complete the upload.
    receipts: Vec<String>,
    /// `None` until the first part is sent.
    upload: Option<OpenUpload>,
}

impl ObjectUpload {
    pub fn new(uploads: Arc<Uploads>, key: String) -> Self {
        Self {
            uploads,
            key,
            sent: Position(0),
            parts: JoinSet::new(),
            receipts: Vec::new(),
            upload: None,
        }
    }

    /// Waits only while the memory budget is spent.
    pub async fn send_part(&mut self, data: Vec<Bytes>) -> Result<()> {
        let upload = match self.upload.take() {
            Some(upload) => upload,
            None => self.uploads.begin(&self.key).await?,
        };
        let upload = self.upload.insert(upload).upload.clone();
        let len = len_of(&data);
        let index = self.receipts.len();
        let lease = self.uploads.memory.lease(len).await;
        while let Some(done) = self.parts.try_join_next() {
            self.record_receipt(done)?;
        }
        let uploads = self.uploads.clone();
        let part = Part { index, position: self.sent, data };
        self.sent = self.sent + len;
        self.receipts.push(String::new());
        self.parts.spawn(async move {
            let _lease = lease;
            Ok((index, uploads.put_part(&upload, part).await?))
        });
        Ok(())
    }

    fn record_receipt(&mut self, done: Result<Result<(usize, String)>, JoinError>) -> Result<()> {
        let (index, receipt) = done??;
        self.receipts[index] = receipt;
        Ok(())
    }

    /// Adds the object's last bytes, which are fewer than a part.
    pub async fn end_with(mut self, data: Vec<Bytes>) -> Result<Completion> {
        if self.upload.is_none() {
            return Ok(async move { self.uploads.put(&self.key, data).await }.boxed());
        }
        if !data.is_empty() {
            self.send_part(data).await?;
        }
        Ok(self.complete().boxed())
    }

    async fn complete(mut self) -> Result<()> {
        while let Some(done) = self.parts.join_next().await {
            self.record_receipt(done)?;
        }
        let Some(upload) = self.upload.take() else { return Ok(()) };
        upload.complete(self.receipts).await
    }
}
