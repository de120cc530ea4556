//! Says so if the cluster behind the proxy has not adopted the archive. Its consumers would otherwise
//! get the brokers' records alone, with no sign that there are more.

use std::time::Duration;

use tokio::time::timeout;

use super::Proxy;
use crate::base::ErrorKind;

const PLACE: &str = "cluster";
const RECHECK_INTERVAL: Duration = Duration::from_secs(5);

impl Proxy {
    pub(super) fn learn_cluster_id(&self, id: Option<&str>) {
        if let Some(id) = id.filter(|&id| self.cluster_id.borrow().as_deref() != Some(id)) {
            self.cluster_id.send_replace(Some(id.to_owned()));
        }
    }

    /// Checks each cluster id that the brokers give, again and again until it passes.
    pub(super) async fn watch_adoption(&self) {
        let mut ids = self.cluster_id.subscribe();
        loop {
            let id = ids.borrow_and_update().clone();
            let checked = match id {
                Some(id) => self.tiers.catalog.archive.check_adopted(&id).await,
                None => Ok(()),
            };
            let pause = if checked.is_ok() { Duration::MAX } else { RECHECK_INTERVAL };
            match checked {
                Ok(()) => self.tiers.problems.clear(PLACE),
                Err(error) if error.kind() == ErrorKind::Refused => {
                    let message = format_args!("the proxy serves no archived records: {error}");
                    self.tiers.problems.report(PLACE, None, message);
                }
                // Readers report a store that fails.
                Err(_) => {}
            }
            let _ = timeout(pause, ids.changed()).await;
        }
    }
}
