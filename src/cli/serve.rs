//! `frostline serve`

use super::{become_service, open_archive};
use crate::broker::{Archived, Broker};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::relay::Relay;
use crate::replay::Catalog;
use crate::wire::{Address, Gate, bind};

#[derive(clap::Args)]
pub struct Arguments {
    /// Where clients connect [default: 127.0.0.1:9092]
    #[arg(long, value_name = "ADDR")]
    listen: Option<Address>,
    /// The address that clients are told to use, if they reach this process by another
    #[arg(long, value_name = "ADDR")]
    advertise: Option<Address>,
    /// Brokers of the cluster to stand in front of, separated by commas
    #[arg(long, value_name = "ADDR", value_delimiter = ',')]
    upstream: Vec<Address>,
}

impl Arguments {
    pub async fn run(self, mut config: Config) -> Result<()> {
        config.serve.listen = self.listen.or(config.serve.listen);
        config.serve.advertise = self.advertise.or(config.serve.advertise);
        if !self.upstream.is_empty() {
            config.serve.upstream = self.upstream;
        }
        let (address, relay) = (config.listen().resolve().await?, config.relay()?);
        let authenticator = if relay.is_none() { config.authenticator(address)? } else { None };
        let gate = Gate::new(config.limits()?, config.tls()?);
        if config.serve.tls.is_none() && !address.ip().is_loopback() {
            tracing::warn!("without [serve.tls], records and passwords cross the network in clear");
        }
        let archive = open_archive(&config, config.cache_size())?;
        let stop = become_service(&config).await?;
        match archive.exists().await {
            Ok(true) => {}
            Ok(false) => tracing::warn!(store = %config.store()?, "there is no archive here yet"),
            // Live traffic must not depend on the store.
            Err(error) if relay.is_some() && error.kind() == ErrorKind::Unavailable => {
                tracing::warn!(%error, "cannot read the archive yet");
            }
            Err(error) => return Err(error),
        }
        let catalog = Catalog::new(archive, config.refresh_interval());
        let archived = Archived::new(catalog, config.reads()?, gate.fetch_memory.clone());
        let listener = bind(address)?;
        let address = listener.local_addr().map_err(Error::unavailable)?;
        tracing::info!(%address, "listening");
        let serve = async {
            match relay {
                Some(settings) => {
                    Relay::new(settings, archived, address).serve(gate, listener).await
                }
                None => {
                    let advertise = config.serve.advertise.clone();
                    Broker { archived, authenticator, advertise }.serve(gate, listener).await;
                    Ok(())
                }
            }
        };
        stop.run_until_cancelled(serve).await.unwrap_or(Ok(()))
    }
}
