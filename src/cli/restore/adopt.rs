//! `frostline restore --into --adopt`

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;

use super::Arguments;
use super::directories::describe;
use crate::app::adopt::{fence, plan_adoption};
use crate::base::words::{count, date, some_of};
use crate::base::{Result, blocking, lock_dir};
use crate::cli::output::{fail_if_any, print_line, progress_bar};
use crate::client::NodeId;
use crate::config::Config;
use crate::format::describe_offsets;
use crate::restore::adopt::{AdoptionPlan, EmptyReplica, Settings};

const PARALLEL_REPLICAS: usize = 4;

impl Arguments {
    pub(super) async fn adopt(&self, config: &Config, into: &Path) -> Result<()> {
        let settings = Settings {
            log_dir: into.to_owned(),
            from_time: self.from_time,
            segment_bytes: self.segment_bytes.0,
        };
        let plan = Arc::new(plan_adoption(config, settings).await?);
        if let Some(time) = self.from_time {
            print_line(format_args!("The brokers get the records from {} on.", date(time)))?;
        }
        if !plan.adopted.is_empty() {
            print_line(format_args!(
                "An earlier run has adopted {}. Nothing more is written there, whatever --from-time says.",
                count(plan.adopted.len() as u64, "partition")
            ))?;
        }
        let writes = plan.last_writes().await?;
        let silence = match self.watch {
            Some(watch) if plan.must_fence() => watch.0,
            _ => plan.silence_needed(&writes, config.cluster_maintenance()?.longest_wait),
        };
        let for_how_long =
            humantime::format_duration(Duration::from_secs(silence.as_secs_f64().ceil() as u64));
        if !self.yes {
            print_plan(&plan).await?;
            if !silence.is_zero() {
                print_line(format_args!(
                    "The old cluster may be alive. Would first watch it for {for_how_long}."
                ))?;
            }
            print_line("Nothing was changed. Add --yes to go ahead.")?;
            return fail_if_any(plan.errors.clone());
        }
        let _lock = blocking(|| lock_dir(into))?;
        if !silence.is_zero() {
            print_line(format_args!(
                "Watching for {for_how_long} whether the old cluster still writes."
            ))?;
            plan.await_silence(&writes, silence).await?;
        }
        if plan.must_fence() {
            fence(&plan).await?;
            print_line(format_args!(
                "The archive now belongs to cluster {:?}. The old cluster is fenced.",
                plan.cluster_id
            ))?;
        }

        let bar = progress_bar("{wide_bar} {pos} of {len} partitions");
        bar.set_length(plan.replicas.len() as u64);
        let tasks = futures::stream::iter(plan.replicas.clone()).map(|replica| {
            let plan = plan.clone();
            tokio::spawn(async move { (plan.write(&replica).await, replica) })
        });
        let mut tasks = tasks.buffered(PARALLEL_REPLICAS);
        let mut done = Vec::new();
        let mut errors = plan.errors.clone();
        while let Some((written, replica)) = tasks.next().await.transpose()? {
            bar.inc(1);
            match written {
                Ok(restored) => {
                    bar.suspend(|| print_line(format_args!("{replica}: {}", describe(&restored))))?;
                    done.push(replica);
                }
                Err(error) => errors.push(error.at(replica)),
            }
        }
        drop(bar);
        print_remaining(&plan, &done, plan.finish(&done).await?)?;
        fail_if_any(errors)
    }
}

async fn print_plan(plan: &AdoptionPlan) -> Result<()> {
    for replica in &plan.replicas {
        let offsets = plan.offsets_for(replica).await?;
        let tail =
            if offsets.is_empty() { "no records".to_owned() } else { describe_offsets(&offsets) };
        print_line(format_args!(
            "{replica}: would get {tail}, and continue at offset {}",
            offsets.end
        ))?;
    }
    if plan.must_fence() {
        print_line(format_args!(
            "Would hand the whole archive to cluster {:?}, and fence the old cluster for good.",
            plan.cluster_id
        ))?;
    }
    Ok(())
}

fn print_remaining(
    plan: &AdoptionPlan,
    done: &[EmptyReplica],
    remaining: Option<BTreeMap<NodeId, Vec<String>>>,
) -> Result<()> {
    let adopted = count((done.len() + plan.adopted.len()) as u64, "partition");
    print_line(format_args!("Broker {} has adopted {adopted} in this log dir.", plan.node))?;
    let Some(remaining) = remaining else {
        return print_line(
            "Start no broker until this has run on every log dir of every broker. `restore --cluster` did not create these topics, so the others are unknown.",
        );
    };
    for (node, replicas) in &remaining {
        print_line(format_args!("Broker {node} remains: {}", some_of(replicas)))?;
    }
    print_line(match remaining.is_empty() {
        true => {
            "Every broker has adopted the archive. Start them, and then restore with --only groups."
        }
        false => "Start no broker until every one has adopted the archive.",
    })
}
