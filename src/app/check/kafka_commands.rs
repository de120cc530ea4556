//! Commands for Kafka's own tools, which an operator can paste into a shell. No I/O.

use crate::base::TopicName;
use crate::client::Permission;
use crate::config::Config;

pub struct KafkaCommands {
    bootstrap: String,
    principal: String,
}

/// What an ACL is about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Resource {
    Cluster,
    AllGroups,
    AllTopics,
    TopicPrefix(String),
    Topics(Vec<TopicName>),
}

impl Resource {
    /// The ACL that covers just what a rule's pattern matches, if the pattern is simple enough.
    pub fn of_pattern(pattern: &str) -> Option<Self> {
        match pattern.strip_suffix('*') {
            Some("") => Some(Self::AllTopics),
            Some(prefix) => {
                prefix.bytes().all(TopicName::allows).then(|| Self::TopicPrefix(prefix.to_owned()))
            }
            None => Some(Self::Topics(vec![pattern.parse().ok()?])),
        }
    }
}

impl KafkaCommands {
    pub fn new(config: &Config) -> Self {
        let cluster = config.cluster.as_ref();
        let sasl = cluster.and_then(|it| it.sasl.as_ref());
        let has_certificate = cluster.and_then(|it| it.tls.as_ref()?.cert_file.as_ref()).is_some();
        // Only the broker knows which name it takes from a token or a certificate.
        let name = match sasl {
            Some(sasl) => sasl.username.as_deref().unwrap_or("SUBJECT-OF-THE-TOKEN"),
            None if has_certificate => "SUBJECT-OF-THE-CERTIFICATE",
            None => "ANONYMOUS",
        };
        let bootstrap = cluster.iter().flat_map(|it| &it.bootstrap).map(ToString::to_string);
        Self { bootstrap: Vec::from_iter(bootstrap).join(","), principal: format!("User:{name}") }
    }

    pub fn allow(&self, permission: Permission, resource: &Resource) -> String {
        let operation = format!("{permission:?}");
        let mut words =
            vec!["--add", "--allow-principal", &self.principal, "--operation", &operation];
        match resource {
            Resource::Cluster => words.push("--cluster"),
            Resource::AllGroups => words.extend(["--group", "*"]),
            Resource::AllTopics => words.extend(["--topic", "*"]),
            Resource::TopicPrefix(prefix) => {
                words.extend(["--topic", prefix, "--resource-pattern-type", "prefixed"])
            }
            Resource::Topics(names) => {
                words.extend(names.iter().flat_map(|it| ["--topic", it.as_str()]))
            }
        }
        self.command("kafka-acls.sh", words)
    }

    pub fn unlimit_retention(&self, topic: &TopicName) -> String {
        self.set_configs(topic, "retention.ms=-1,retention.bytes=-1")
    }

    pub fn set_configs(&self, topic: &TopicName, configs: &str) -> String {
        let words = [
            "--alter",
            "--entity-type",
            "topics",
            "--entity-name",
            topic.as_str(),
            "--add-config",
            configs,
        ];
        self.command("kafka-configs.sh", words.into())
    }

    fn command(&self, tool: &str, words: Vec<&str>) -> String {
        let all = [tool, "--bootstrap-server", &self.bootstrap].into_iter().chain(words);
        shlex::Quoter::new().allow_nul(true).join(all).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_acl_is_no_wider_than_its_rule_and_a_name_stays_one_word() {
        let config =
            "[cluster]\nbootstrap = ['b:1']\nsasl = { mechanism = 'PLAIN', username = 'a; rm $x' }";
        let commands = KafkaCommands::new(&Config::parse(config).unwrap());
        let words = |pattern| {
            let command = commands.allow(Permission::Delete, &Resource::of_pattern(pattern)?);
            Some(shlex::split(&command).unwrap()[5..].join("|"))
        };
        let start = "User:a; rm $x|--operation|Delete|--topic|";
        assert_eq!(words("*").unwrap(), format!("{start}*"));
        assert_eq!(words("orders").unwrap(), format!("{start}orders"));
        assert_eq!(
            words("orders.*").unwrap(),
            format!("{start}orders.|--resource-pattern-type|prefixed")
        );
        assert_eq!(["*.eu", "a?*", "{a,b}"].map(words), [None, None, None]);
    }
}
