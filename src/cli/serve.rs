//! `frostline serve`

use crate::app::run_server;
use crate::base::Result;
use crate::config::Config;
use crate::protocol::Address;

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
    /// With --upstream, fill in only topics that match this glob; may be repeated
    #[arg(long = "topic", value_name = "GLOB", allow_hyphen_values = true)]
    topics: Vec<String>,
}

impl Arguments {
    /// Overrides the config with the flags that were given.
    pub fn apply(self, config: &mut Config) -> Result<()> {
        config.serve.listen = self.listen.or(config.serve.listen.take());
        config.serve.advertise = self.advertise.or(config.serve.advertise.take());
        if !self.upstream.is_empty() {
            config.serve.upstream = self.upstream;
        }
        if !self.topics.is_empty() {
            config.serve.topics = Some(self.topics.try_into()?);
        }
        Ok(())
    }

    pub async fn run(self, mut config: Config) -> Result<()> {
        self.apply(&mut config)?;
        run_server(&config).await
    }
}
