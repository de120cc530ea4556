//! `frostline run`

use super::serve;
use crate::app::{Node, start_service};
use crate::base::Result;
use crate::config::Config;

#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    #[command(flatten)]
    serve: serve::Arguments,
    /// Let the embedded log start on a store that lacks its archive, and give up what it evicted
    #[arg(long)]
    archive_is_lost: bool,
}

impl Arguments {
    pub async fn run(self, mut config: Config) -> Result<()> {
        self.serve.apply(&mut config)?;
        let admin = start_service(&config).await?;
        Node::start(config, &admin, self.archive_is_lost).await?.finish().await
    }
}
