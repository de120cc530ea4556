//! A segment's object as a file, for readers that have no index.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use tokio::runtime::Handle;

use crate::base::{Position, ReadAt, Stat};
use crate::store::Store;

pub struct StoredObject {
    store: Store,
    key: String,
    runtime: Handle,
}

impl StoredObject {
    /// Each read waits for a request, so it must happen inside `blocking`.
    pub fn open(store: Store, key: String) -> Arc<dyn ReadAt> {
        Arc::new(Self { store, key, runtime: Handle::current() })
    }
}

impl ReadAt for StoredObject {
    fn read_at(&self, position: Position, len: usize) -> io::Result<Bytes> {
        let read = self.store.get_range(&self.key, position.0..(position + len as u64).0);
        self.runtime.block_on(read).map_err(io::Error::other)
    }

    fn stat(&self) -> io::Result<Stat> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
