//! `frostline restore --cluster`

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use futures::StreamExt;
use serde_json::json;

use super::{Arguments, Part};
use crate::app::{SMALL_CACHE, open_archive, open_client, open_keys};
use crate::base::words::{count, date, size};
use crate::base::{Error, Result};
use crate::cli::output::{fail_if_any, print_json, print_line, printable, progress_bar};
use crate::config::Config;
use crate::format::describe_offsets;
use crate::restore::cluster::{
    ClusterPlan, Context, CopiedPartition, GroupMove, Parts, Settings, TargetTopic, offsets_lost,
};

impl Arguments {
    pub(super) async fn restore_cluster(&self, config: &Config) -> Result<()> {
        let settings = self.cluster_settings()?;
        let parts = settings.parts;
        let client = open_client(config)?.ok_or_else(|| Error::usage("give --cluster"))?;
        let archive = open_archive(config, SMALL_CACHE)?;
        if parts.records {
            archive.require_master_key().await?;
        }
        let context = Context::new(archive, open_keys(config)?, client, settings);
        let mut plan = ClusterPlan::new(context).await?;
        plan.notes.iter().try_for_each(|note| self.say(note))?;
        if !plan.refusals.is_empty() {
            self.say("Nothing was changed.")?;
            return fail_if_any(plan.refusals);
        }
        if parts.topics {
            if !self.dry_run {
                plan.create_topics().await?;
            }
            plan.topics.iter().try_for_each(|topic| self.print_topic(topic))?;
        }
        if parts.acls {
            if !self.dry_run {
                plan.create_acls().await?;
            }
            let verb = if self.dry_run { "Would create" } else { "Created" };
            self.say(format_args!("{verb} {}.", count(plan.acls.len() as u64, "ACL")))?;
        }
        let mut errors = plan.errors.clone();
        if parts.topics && !parts.records && !self.dry_run {
            match plan.record_placement().await {
                Ok(true) => self.say("To adopt the archive, stop every broker, and run `frostline restore --into LOG_DIR --adopt` on each.")?,
                Ok(false) => {}
                Err(error) => errors.push(error.at("the topics exist, but an adoption cannot tell which brokers remain")),
            }
        }
        let plan = Arc::new(plan);
        let copied = self.copy(&plan, &mut errors).await?;
        let mut moves = Vec::new();
        if parts.groups && self.dry_run && parts.records {
            plan.groups()
                .iter()
                .try_for_each(|group| self.say(format_args!("group {group:?}: would move")))?;
        } else if parts.groups {
            moves = plan.group_moves(&copied).await?;
            if !self.dry_run {
                errors.extend(plan.move_groups(&moves).await);
            }
            self.print_moves(&plan, &moves)?;
        }
        if self.json {
            print_json(&summary(&plan, self.dry_run, &copied, &moves))?;
        }
        fail_if_any(errors)
    }

    fn cluster_settings(&self) -> Result<Settings> {
        let has = |part| self.only.is_empty() || self.only.contains(&part);
        if self.rate.is_some_and(|rate| rate.0 == 0) {
            return Err(Error::usage("--rate must be above 0"));
        }
        Ok(Settings {
            parts: Parts {
                topics: has(Part::Topics),
                acls: has(Part::Acls),
                records: has(Part::Records),
                groups: has(Part::Groups),
            },
            topics: self.topics.clone(),
            groups: (!self.groups.is_empty())
                .then(|| self.groups.clone().try_into())
                .transpose()?,
            renames: self.renames.clone(),
            from_time: self.from_time,
            to_time: self.to_time,
            replication_factor: self.replication_factor,
            configs: self.topic_configs.clone(),
            bytes_per_second: self.rate.map(|rate| rate.0),
            metadata_time: self.metadata_time,
        })
    }

    /// With `--json`, standard output holds only the summary.
    fn say(&self, line: impl Display) -> Result<()> {
        let line = printable(line.to_string().as_bytes());
        if self.json {
            tracing::info!("{line}");
            return Ok(());
        }
        print_line(line)
    }

    fn print_topic(&self, topic: &TargetTopic) -> Result<()> {
        let name = &topic.name;
        let Some(creation) = &topic.creation else {
            let has_overrides = !self.topic_configs.is_empty() || self.replication_factor.is_some();
            let ignored = if has_overrides { ", whatever the flags say" } else { "" };
            return self.say(format_args!("{name}: exists, and keeps its configs{ignored}"));
        };
        let verb = if self.dry_run { "would create" } else { "created" };
        let from = Some(topic.source_name())
            .filter(|it| it != name.as_str())
            .map(|it| format!(" from {it}"));
        let configs = creation.configs.iter().map(|(name, value)| format!(", {name}={value}"));
        self.say(format_args!(
            "{name}: {verb}{} with {}, {}{}",
            from.unwrap_or_default(),
            count(creation.partitions as u64, "partition"),
            count(creation.replication_factor.unwrap_or(1) as u64, "replica"),
            configs.collect::<String>()
        ))?;
        topic.notes.iter().try_for_each(|note| self.say(format_args!("{name}:   {note}")))
    }

    async fn copy(
        &self,
        plan: &Arc<ClusterPlan>,
        errors: &mut Vec<Error>,
    ) -> Result<Vec<CopiedPartition>> {
        let mut copied = Vec::new();
        if self.dry_run {
            for copy in plan.copies.iter().filter(|copy| !copy.offsets.is_empty()) {
                let (topic, index) = &copy.partition;
                self.say(format_args!(
                    "{topic}-{index}: would copy {} ({}){}",
                    describe_offsets(&copy.offsets),
                    size(copy.bytes),
                    if copy.needs_keys { ", less any records without a key" } else { "" }
                ))?;
            }
            return Ok(copied);
        }
        let bar = progress_bar("{wide_bar} {percent}%, {eta} left");
        bar.set_length(
            plan.copies.iter().map(|it| (it.offsets.end - it.offsets.start) as u64).sum(),
        );
        let advanced = bar.clone();
        let mut results = std::pin::pin!(plan.copy_records(move |offsets| advanced.inc(offsets)));
        while let Some(result) = results.next().await {
            match result {
                Ok(partition) => {
                    bar.suspend(|| self.say(describe(&partition)))?;
                    errors.extend(partition.check_counts().err());
                    copied.push(partition);
                }
                Err(error) => errors.push(error),
            }
        }
        bar.finish_and_clear();
        copied.sort_by(|left, right| {
            (&left.topic, left.partition).cmp(&(&right.topic, right.partition))
        });
        if !plan.copies.is_empty() {
            self.say(format_args!(
                "Copied {} in {} of {}. The cluster has {}.",
                count(copied.iter().map(|it| it.records as u64).sum(), "record"),
                copied.len(),
                count(plan.copies.len() as u64, "partition"),
                copied.iter().map(|it| it.in_cluster).sum::<i64>()
            ))?;
        }
        let earlier: i64 = copied.iter().map(|it| it.records - it.written_now).sum();
        if earlier > 0 {
            self.say(format_args!("An earlier run had written {earlier} of them."))?;
        }
        let left_out = copied.iter().map(|it| it.left_out);
        let left_out = left_out.map(|it| it.of_unknown_outcome + it.without_key).sum();
        if left_out > 0 {
            self.say(format_args!("Left out {}.", count(left_out, "record")))?;
        }
        Ok(copied)
    }

    fn print_moves(&self, plan: &ClusterPlan, moves: &[GroupMove]) -> Result<()> {
        let verb = if self.dry_run { "would resume" } else { "resumes" };
        for each in moves {
            let GroupMove { group, topic, partition, saved_offset, offset, .. } = each;
            let mut line = match each.stays_at {
                Some(later) => format!(
                    "group {group:?}: {topic}-{partition} stays at {later}, which is past {offset}; to go back, delete the group and run this again"
                ),
                None if offset == saved_offset => {
                    format!("group {group:?}: {topic}-{partition} {verb} at {offset}")
                }
                None => format!(
                    "group {group:?}: {topic}-{partition} {verb} at {offset}, and was at {saved_offset}"
                ),
            };
            if each.lost_offsets > 0 {
                line += &format!(
                    "; it had read {} that the archive never got",
                    count(each.lost_offsets as u64, "offset")
                );
            }
            if each.repeated_records > 0 {
                line += &format!(
                    "; it may get {} again",
                    count(each.repeated_records as u64, "record")
                );
            }
            self.say(line)?;
        }
        match plan.groups_saved_at.filter(|_| !moves.is_empty()) {
            Some(time) => {
                self.say(format_args!("These are the offsets that were saved at {}.", date(time)))?
            }
            None => return self.say("No group's offsets were saved for these topics."),
        }
        match offsets_lost(moves) {
            0 => self.say("No group had read beyond the archive."),
            lost => self
                .say(format_args!("The disaster cost at least {}.", count(lost as u64, "offset"))),
        }
    }
}

fn describe(copied: &CopiedPartition) -> String {
    let CopiedPartition { topic, partition, offsets, records, written_now, left_out, .. } = copied;
    let mut line = format!("{topic}-{partition}: {}", count(*records as u64, "record"));
    if !offsets.is_empty() {
        line += &format!(" from {}", describe_offsets(offsets));
    }
    if written_now < records {
        line += &format!(", {} of them by an earlier run", records - written_now);
    }
    for (number, why) in [
        (left_out.of_unknown_outcome, "of unknown outcome"),
        (left_out.without_key, "without a key"),
    ] {
        if number > 0 {
            line += &format!("; left out {} {why}", count(number, "record"));
        }
    }
    if copied.newer_offsets > 0 {
        line += &format!(
            "; cannot add the archive's {} after them",
            count(copied.newer_offsets as u64, "offset")
        );
    }
    line
}

fn summary(
    plan: &ClusterPlan,
    dry_run: bool,
    copied: &[CopiedPartition],
    moves: &[GroupMove],
) -> serde_json::Value {
    let topics = plan.topics.iter().map(|topic| {
        let created = topic.creation.as_ref().map(|it| {
            json!({"partitions": it.partitions, "replication_factor": it.replication_factor, "configs": it.configs})
        });
        (&topic.name, json!({"from": topic.source_name(), "created": created, "notes": topic.notes}))
    });
    let planned = plan.copies.iter().map(|it| {
        json!({"topic": it.partition.0, "partition": it.partition.1, "offsets": it.offsets, "bytes": it.bytes})
    });
    json!({
        "dry_run": dry_run,
        "topics": BTreeMap::from_iter(topics),
        "acls": plan.acls.len(),
        "planned": Vec::from_iter(planned),
        "partitions": copied,
        "records": copied.iter().map(|it| it.records).sum::<i64>(),
        "in_cluster": copied.iter().map(|it| it.in_cluster).sum::<i64>(),
        "groups": moves,
        "groups_saved_at": plan.groups_saved_at,
        "lost_offsets": offsets_lost(moves),
        "notes": plan.notes,
    })
}
