//! Tries Frostline's own login: each broker, each permission, and the retention that it finds.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::join_all;

use super::kafka_commands::{KafkaCommands, Resource};
use super::{Report, Verdict};
use crate::app::{missing_login_warning, open_archive, open_client};
use crate::archive::Topic;
use crate::base::words::{count, size, some_of};
use crate::base::{Result, TopicName};
use crate::cleanup::Retention;
use crate::client::{BrokerCleanup, Client, ClusterDescription, Permission};
use crate::config::{Config, Span};
use crate::maintain::cluster::{ClusterSettings, Hold};

/// With eviction, a topic's own retention should outlast this long a stop of every sidecar.
const LONGEST_OUTAGE: Duration = Duration::from_secs(7 * 86_400);
/// No topic or group is likely to have this name, so only an ACL for all of them covers it.
const UNUSED_NAME: &str = "--frostline-check--";

struct LoginCheck<'a> {
    config: &'a Config,
    settings: ClusterSettings,
    client: &'a Client,
    commands: KafkaCommands,
    /// Whether topics are archived over the protocol, or may be about to be.
    lacks_pins: bool,
    report: &'a mut Report,
}

/// Returns the cluster's id, if the login works.
pub async fn check(
    config: &Config,
    archived: &[Topic],
    report: &mut Report,
) -> Result<Option<String>> {
    let Some(client) = open_client(config)? else {
        missing_login_warning(config)?
            .inspect(|warning| report.add("eviction", Verdict::Warn, warning));
        return Ok(None);
    };
    let cluster = match client.describe(None).await {
        Ok(cluster) => cluster,
        Err(error) => {
            report.add("login", Verdict::Fail, error);
            return Ok(None);
        }
    };
    // Another check has reported a store that cannot be opened or read.
    let listed = async { open_archive(config, 0)?.offloaders().await }.await.unwrap_or_default();
    let has_no_sidecar =
        config.offload.log_dirs.is_empty() && (archived.is_empty() || !listed.0.is_empty());
    let mut check = LoginCheck {
        lacks_pins: config.offload.from_cluster || has_no_sidecar,
        config,
        settings: config.cluster_maintenance()?,
        client: &client,
        commands: KafkaCommands::new(config),
        report,
    };
    if let Err(error) = check.run(&cluster, archived).await {
        check.report.add("login", Verdict::Fail, error);
    }
    Ok(Some(cluster.id))
}

impl LoginCheck<'_> {
    async fn run(&mut self, cluster: &ClusterDescription, archived: &[Topic]) -> Result<()> {
        let client = self.client;
        let logins = cluster
            .brokers
            .iter()
            .map(|&node| async move { client.session(Some(node)).await?.describe(&[]).await });
        let logins: Result<Vec<_>> = join_all(logins).await.into_iter().collect();
        let summary =
            logins.map(|all| format!("it works on {}", count(all.len() as u64, "broker")));
        self.report.add_result("login", Verdict::Fail, summary);

        let is_archived = !archived.is_empty();
        // The cluster does not list a topic that the login may not describe, but the archive may.
        let listed =
            cluster.topics.keys().filter(|it| cluster.topic(it).is_none_or(|it| !it.is_internal));
        let archived = archived.iter().filter(|it| it.current).map(|it| &it.name);
        let mut topics = Vec::from_iter(listed.chain(archived).cloned());
        topics.sort();
        topics.dedup();
        self.check_all_topics(Permission::Describe, &topics).await?;
        self.check_all_topics(Permission::DescribeConfigs, &topics).await?;
        let evicts = !self.config.evicting_rules()?.is_empty();
        let fetches = self.config.offload.from_cluster;
        // An offloader's login needs less than a maintainer's.
        if !fetches || evicts || self.config.maintain.is_some() {
            let allowed = self.client.may_describe_cluster().await?;
            self.add_describe(
                allowed,
                Resource::Cluster,
                "the cluster, for its ACLs and its disks",
            );
            let allowed = self.client.may_describe_group(UNUSED_NAME).await?;
            self.add_describe(allowed, Resource::AllGroups, "every group, for its offsets");
        }
        if !is_archived && evicts && !fetches {
            let message = "nothing is evicted until sidecars archive to this store; check its URL, and start them";
            self.report.add("eviction", Verdict::Warn, message);
        }
        topics.retain(|name| self.settings.topics.chooses(name));
        if fetches {
            self.check_read(&topics).await?;
            self.check_rack(cluster);
        }
        self.check_delete(&topics).await?;
        self.check_retention(&topics).await
    }

    fn add_describe(&mut self, is_allowed: bool, resource: Resource, what: &str) {
        if is_allowed {
            return self.report.add(
                "permissions",
                Verdict::Ok,
                format_args!("it may Describe {what}"),
            );
        }
        let commands = vec![self.commands.allow(Permission::Describe, &resource)];
        let message = format_args!("it may not Describe {what}");
        self.report.add_with_commands("permissions", Verdict::Fail, message, commands);
    }

    async fn check_all_topics(
        &mut self,
        permission: Permission,
        topics: &[TopicName],
    ) -> Result<()> {
        let denied = self.client.denied_topics(permission, topics).await?;
        let unused = Vec::from_iter(UNUSED_NAME.parse());
        let covers_all = self.client.denied_topics(permission, &unused).await?.is_empty();
        let (verdict, message) = match (denied.is_empty(), covers_all) {
            (true, true) => (Verdict::Ok, format!("it may {permission:?} every topic")),
            (true, false) => (
                Verdict::Warn,
                format!(
                    "it may not {permission:?} every topic, so some may be neither evicted nor saved"
                ),
            ),
            (false, _) => {
                (Verdict::Fail, format!("it may not {permission:?} {}", some_of(&denied)))
            }
        };
        let command =
            (verdict != Verdict::Ok).then(|| self.commands.allow(permission, &Resource::AllTopics));
        self.report.add_with_commands("permissions", verdict, message, Vec::from_iter(command));
        Ok(())
    }

    async fn check_read(&mut self, topics: &[TopicName]) -> Result<()> {
        let denied = self.client.denied_topics(Permission::Read, topics).await?;
        if denied.is_empty() {
            let message =
                format_args!("it may Read the {} to archive", count(topics.len() as u64, "topic"));
            self.report.add("permissions", Verdict::Ok, message);
            return Ok(());
        }
        let message = format!("it may not Read {}", some_of(&denied));
        let command = self.commands.allow(Permission::Read, &Resource::Topics(denied));
        self.report.add_with_commands("permissions", Verdict::Fail, message, vec![command]);
        Ok(())
    }

    fn check_rack(&mut self, cluster: &ClusterDescription) {
        let Some(rack) =
            self.config.offload.rack.as_deref().map(str::trim).filter(|it| !it.is_empty())
        else {
            return;
        };
        let racks = BTreeSet::from_iter(cluster.racks.values().map(String::as_str));
        match racks.contains(rack) {
            true => self.report.add(
                "rack",
                Verdict::Ok,
                format_args!("replicas in {rack:?} are fetched from first"),
            ),
            false => {
                let message = format_args!(
                    "no broker is in {rack:?}, so leaders are fetched from; the brokers' racks are {racks:?}"
                );
                self.report.add("rack", Verdict::Warn, message);
            }
        }
    }

    /// Fails a topic whose own cleanup is too quick for an offloader without pins.
    fn has_room_without_pins(&mut self, name: &TopicName, cleanup: &BrokerCleanup) -> bool {
        let Some(risk) = self.settings.retention_risk(name, cleanup).filter(|_| self.lacks_pins)
        else {
            return true;
        };
        let evicts = !self.settings.policies.of(name).local_retention.is_unlimited();
        let command = match evicts && !cleanup.compacts && cleanup.tiered_after.is_none() {
            true => self.commands.unlimit_retention(name),
            false => self.commands.set_configs(name, &risk.remedy()),
        };
        let unless = if self.config.offload.from_cluster {
            ""
        } else {
            "; this is no concern if sidecars archive it"
        };
        self.report.add_with_commands(
            "broker retention",
            Verdict::Fail,
            format_args!("{name}: {risk}{unless}"),
            vec![command],
        );
        false
    }

    /// Delete also allows deleting a whole topic, so it is asked for only where a rule needs it.
    async fn check_delete(&mut self, topics: &[TopicName]) -> Result<()> {
        let rules = &self.settings.policies.0;
        for (nth, pattern) in self.config.evicting_rules()? {
            let first_match =
                |name: &TopicName| rules.iter().position(|it| it.0.matches(name.as_str()));
            let mut ruled =
                Vec::from_iter(topics.iter().filter(|it| first_match(it) == Some(nth)).cloned());
            if ruled.is_empty() {
                let message = format_args!("{pattern:?} matches no topic that the login can see");
                self.report.add("eviction", Verdict::Warn, message);
            }
            let resource = Resource::of_pattern(pattern);
            // Stands for the topics that the rule will match later.
            ruled.extend(
                resource.as_ref().and_then(|_| pattern.replace('*', UNUSED_NAME).parse().ok()),
            );
            ruled.sort();
            ruled.dedup();
            let denied = self.client.denied_topics(Permission::Delete, &ruled).await?;
            let what = format!("Delete from the topics that {pattern:?} matches");
            let existing = Vec::from_iter(denied.iter().filter(|it| topics.contains(it)).cloned());
            let (verdict, message) = match (denied.is_empty(), existing.is_empty()) {
                (true, _) => (Verdict::Ok, format!("it may {what}")),
                (false, true) => (Verdict::Warn, format!("it may not {what} in future")),
                (false, false) => {
                    (Verdict::Fail, format!("it may not {what}: {}", some_of(&existing)))
                }
            };
            let resource = resource.unwrap_or(Resource::Topics(existing));
            let command = (verdict != Verdict::Ok)
                .then(|| self.commands.allow(Permission::Delete, &resource));
            self.report.add_with_commands("permissions", verdict, message, Vec::from_iter(command));
        }
        Ok(())
    }

    async fn check_retention(&mut self, topics: &[TopicName]) -> Result<()> {
        let mut evicted = 0;
        for (name, configs) in self.client.topic_configs(None, topics).await? {
            // A denial is reported above, and an archived topic may have been deleted.
            let Ok(configs) = configs else { continue };
            let local = self.settings.policies.of(&name).local_retention;
            let has_room = self.has_room_without_pins(&name, &configs.cleanup);
            if configs.cleanup.compacts && !local.is_unlimited() {
                self.report.add(
                    "eviction",
                    Verdict::Warn,
                    format_args!("{name}: {}", Hold::Compacted),
                );
                continue;
            }
            evicted += u64::from(!local.is_unlimited());
            // Fetches also reach what Kafka's own tiering has moved off the disks.
            let tiered_after =
                configs.cleanup.tiered_after.filter(|_| !self.config.offload.from_cluster);
            let cleanup = BrokerCleanup { tiered_after, ..configs.cleanup };
            let Some(risk) =
                retention_risk(&cleanup, local, self.settings.longest_wait).filter(|_| has_room)
            else {
                continue;
            };
            // Without eviction, unlimited retention would fill the disks.
            let command = (!local.is_unlimited() && configs.cleanup.tiered_after.is_none())
                .then(|| self.commands.unlimit_retention(&name));
            let message = format_args!("{name}: {risk}");
            self.report.add_with_commands(
                "broker retention",
                Verdict::Warn,
                message,
                Vec::from_iter(command),
            );
        }
        let message = match self.config.evicting_rules()?.is_empty() {
            true => {
                "it is off, since no rule sets local_retention or local_retention_bytes".to_owned()
            }
            false => format!("it applies to {}", count(evicted, "topic")),
        };
        self.report.add("eviction", Verdict::Ok, message);
        Ok(())
    }
}

/// How the broker's own retention could delete records that are not archived, if it could.
fn retention_risk(
    cleanup: &BrokerCleanup,
    local: Retention,
    longest_wait: Duration,
) -> Option<String> {
    let own = cleanup.retention_on_disk();
    let first = "so the broker would delete first, whether or not the records are archived";
    match (own.age, own.bytes) {
        (Some(age), _) if age < longest_wait => Some(format!(
            "the broker keeps records for {}, and an upload with a takeover can take {}, {first}",
            Span(age),
            Span(longest_wait)
        )),
        _ if local.is_unlimited() => None,
        (Some(age), _) if local.age.is_some_and(|local| age <= local) => {
            Some(format!("its own retention, {}, is within local_retention, {first}", Span(age)))
        }
        (_, Some(bytes)) => Some(format!("its own retention.bytes is {}, {first}", size(bytes))),
        (Some(age), _) if age <= local.age.unwrap_or_default().saturating_add(LONGEST_OUTAGE) => {
            Some(format!(
                "its own retention is {}, so a stop of every offloader for that long would lose records",
                Span(age)
            ))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_brokers_own_retention_must_outlast_eviction_by_a_week() {
        let hours = |count: u64| Duration::from_secs(count * 3600);
        for (own_hours, own_bytes, local_hours, expected) in [
            (None, None, Some(6), ""),
            (Some(24 * 30), None, Some(6), ""),
            (Some(24 * 7), None, Some(6), "would lose records"),
            (Some(6), None, Some(6), "within local_retention"),
            (None, Some(1 << 30), Some(6), "retention.bytes is 1.0 GiB"),
            (Some(6), Some(1 << 30), None, ""),
            (Some(0), None, None, "takeover"),
        ] {
            let retention = Retention { age: own_hours.map(hours), bytes: own_bytes };
            let local = Retention { age: local_hours.map(hours), bytes: None };
            let risk =
                retention_risk(&BrokerCleanup { retention, ..Default::default() }, local, hours(1));
            let risk = risk.unwrap_or_default();
            assert!(risk.contains(expected) && risk.is_empty() == expected.is_empty(), "{risk}");
        }
        let kafkas_default = Retention { age: Some(hours(7 * 24)), bytes: None };
        let cleanup = BrokerCleanup { retention: kafkas_default, ..Default::default() };
        let by_size = Retention { age: None, bytes: Some(1 << 30) };
        assert!(retention_risk(&cleanup, by_size, hours(1)).is_some());
    }
}
