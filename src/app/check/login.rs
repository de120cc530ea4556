//! Tries Frostline's own login: each broker, each permission, and the retention that it finds.

use std::time::Duration;

use futures::future::join_all;

use super::kafka_commands::{KafkaCommands, Resource};
use super::{Report, Verdict};
use crate::app::{missing_login_warning, open_client};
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
    let mut check = LoginCheck {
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
        let allowed = self.client.may_describe_cluster().await?;
        self.add_describe(allowed, Resource::Cluster, "the cluster, for its ACLs and its disks");
        let allowed = self.client.may_describe_group(UNUSED_NAME).await?;
        self.add_describe(allowed, Resource::AllGroups, "every group, for its offsets");

        if !is_archived && !self.config.evicting_rules()?.is_empty() {
            let message = "nothing is evicted until sidecars archive to this store; check its URL, and start them";
            self.report.add("eviction", Verdict::Warn, message);
        }
        topics.retain(|name| self.settings.topics.chooses(name));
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
            if configs.cleanup.compacts && !local.is_unlimited() {
                self.report.add(
                    "eviction",
                    Verdict::Warn,
                    format_args!("{name}: {}", Hold::Compacted),
                );
                continue;
            }
            evicted += u64::from(!local.is_unlimited());
            let Some(risk) = retention_risk(&configs.cleanup, local, self.settings.longest_wait)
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
                "its own retention is {}, so a stop of every sidecar for that long would lose records",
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
