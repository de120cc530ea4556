//! Parsing the config file, and the errors that mistakes in it give.

use std::time::Duration;

use super::*;
use crate::base::FileSource;

const EXAMPLE: &str = include_str!("../../config.example.toml");

fn error_of(text: &str) -> String {
    let checked = Config::parse(text).and_then(|config| {
        config.proxy()?;
        config.users("192.0.2.1:9092".parse().unwrap())?.map(FileSource::open).transpose()?;
        config.tls().and(config.issuer())?;
        config.keys()?;
        config.offload()
    });
    checked.unwrap_err().to_string()
}

#[test]
fn the_example_shows_the_defaults() {
    let bare = "store = 's3://bucket/prefix'\ndata_dir = '/var/lib/frostline'\n[offload]\nlog_dirs = ['/var/lib/kafka/data']";
    let describe = |text| {
        let config = Config::parse(text).unwrap();
        let offload = crate::offload::Settings {
            topics: Default::default(),
            policies: Default::default(),
            shredding: Default::default(),
            ..config.offload().unwrap()
        };
        let policy = config.policies().unwrap().of(&"orders".parse().unwrap());
        let maintain = crate::maintain::Settings {
            policies: Default::default(),
            ..config.maintain().unwrap()
        };
        let serve = (
            config.listen(),
            config.cache_size(),
            config.refresh_interval(),
            config.reads(),
            config.limits(),
        );
        format!("{offload:?} {serve:?} {policy:?} {maintain:?} {:?}", config.storage())
    };
    assert_eq!(describe(EXAMPLE), describe(bare));
}

#[test]
fn the_examples_commented_out_keys_parse() {
    let enabled: Vec<_> = EXAMPLE
        .lines()
        .map(|line| if line.starts_with("# ") { line } else { line.trim_start_matches('#') })
        .collect();
    assert_eq!(Config::parse(&enabled.join("\n")).unwrap().serve.users[0].name, "analytics");
}

#[test]
fn mistakes_are_named_with_their_remedy() {
    let offload =
        "store = 's3://b'\n[serve]\nallow_anonymous = true\n[offload]\nlog_dirs = ['/k']\n";
    let topic = format!("{offload}[[topics]]\nmatch = 'a.*'\n");
    let proxy = "[serve]\nupstream = ['k:1']\n";
    let certificates = "[serve.client_certificates]\nca_file = 'ca'\n";
    let user = "[[serve.users]]\nname = 'a'\nsubject = 'CN=a'\n";
    for (text, expected) in [
        (format!("{proxy}{certificates}subjects = ['*']"), "also needs issuer_cert_file"),
        (format!("{proxy}{certificates}subjects = ['/O=x/CN=a']"), "from \"/O=x/CN=a\" on"),
        (format!("{proxy}broker_host = 'b{{id}}.example.com'"), "needs [serve.tls]"),
        (format!("{proxy}broker_host = 'b{{id}}.example.com:9093'"), "and no port"),
        (user.to_owned(), "needs [serve.client_certificates]"),
        (
            format!("[serve]\nallow_plaintext_passwords = true\n{certificates}{user}"),
            "needs [serve.tls]",
        ),
        (
            format!("{topic}cleanup = 'compact'\nbypass_broker_after = '1h'"),
            "no effect with compaction",
        ),
        (
            "[offload]\nmax_lagg = '1s'".to_owned(),
            "line 2: unknown key `max_lagg`; the nearest here is `max_lag`",
        ),
        ("[offload]\nmax_lag = 600".to_owned(), "line 2, max_lag: \"600\" is not a duration"),
        ("background_nice = '5'".to_owned(), "expected a whole number, without quotes"),
        ("[serve]\nmax_connections = '5'".to_owned(), "expected a whole number, without quotes"),
        ("[encryption]\nmaster_key_file = ' '".to_owned(), "master_key_file: the path is empty"),
        ("[offload]\npin_limit = '20G'".to_owned(), "is not a size"),
        ("[offload]\ntopics = ['[a']".to_owned(), "unclosed"),
        (String::new(), "serve.allow_anonymous"),
        (
            "[serve]\nupstream = ['k:1']\n[serve.upstream_tls]\ncert_file = 'c'".to_owned(),
            "every client would then act as its owner",
        ),
        (
            "[serve]\nupstream = ['k:1']\n[[serve.users]]\nname = 'a'".to_owned(),
            "the broker authenticates",
        ),
        ("[[serve.users]]\nname = 'a'".to_owned(), "needs either a password"),
        (format!("{offload}pin_dirs = ['/k/pins']"), "inside the log dir"),
        (format!("{offload}part_size = '1MiB'"), "from 5MiB"),
        (
            format!("{topic}cleanup = 'compact'\nshred_by = 'key'"),
            "match = \"a.*\": shred_by cannot go together with compaction",
        ),
        (format!("{topic}cleanup = 'compact'\nretention = '1d'"), "compact,delete"),
        (format!("{topic}cleanup = 'compact,compact'"), "is not \"delete\""),
        (format!("{topic}delete_retention = '1d'"), "no effect without cleanup"),
        (format!("{topic}cleanup = 'compact'\nmin_cleanable_dirty_ratio = 50"), "from 0 to 1"),
        (format!("{topic}shred_by = 'key'"), "needs a [shred] table"),
        (format!("{topic}shred_by = 'header: id'"), "no spaces"),
        (
            format!("{offload}[shred]\nkey_store = 's3://b/keys'\nmaster_key_file = 'k'"),
            "apart from the store",
        ),
    ] {
        assert!(error_of(&text).contains(expected), "{text}: {}", error_of(&text));
    }
}

#[test]
fn a_password_is_never_in_errors_or_debug_output() {
    for line in
        ["password = 271828", "password = 'x271828", "password = x271828", "pasword = '271828'"]
    {
        assert!(
            !error_of(&format!("[[serve.users]]\nname = 'a'\n{line}")).contains("271828"),
            "{line}"
        );
    }
    assert!(
        !format!(
            "{:?}",
            Config::parse("[[serve.users]]\nname = 'a'\npassword = '271828'").unwrap()
        )
        .contains("271828")
    );
}

#[test]
fn sizes_durations_and_times_parse_in_their_usual_forms() {
    assert_eq!(
        ["512", "64MiB", "1.5 GB", "2kib"].map(|text| text.parse::<Size>().unwrap().0),
        [512, 64 << 20, 1_500_000_000, 2048]
    );
    assert_eq!("1h 30m".parse::<Span>().unwrap().0, Duration::from_secs(5400));
    assert!(["-1s", "5M", "9999999y"].iter().all(|text| text.parse::<Span>().is_err()));
    let times = ["1970-01-02", "1970-01-02T01:00:00+01:00", "86400000"]
        .map(|text| parse_time(text).unwrap().0);
    assert_eq!(times, [86_400_000; 3]);
    assert!(parse_time("2026-03-01T09:30:00").is_err());
}

#[test]
fn variables_are_expanded_and_kafka_names_and_ambiguous_units_are_refused() {
    let variables = |name: &str| {
        [("HOME", "/home/ada"), ("BUCKET", "b"), ("EMPTY", "")]
            .iter()
            .find(|(known, _)| *known == name)
            .map(|(_, value)| value.to_string())
    };
    let text = "\u{feff}store = 's3://${BUCKET}/${EMPTY:-kafka}/'\r\ndata_dir = '~/state/'\r\n[[serve.users]]\r\nname = 'a'\r\npassword = 'p$${x}$'\r\n\
                [[topics]]\r\nmatch = '*'\r\nretention = '7 Days'\r\nretention_bytes = '1 GiB'\r\n[embedded.topic_defaults]\r\nretention.ms = 5\r\n";
    let config = Config::parse_with(text, &variables).unwrap();
    let retention = config.policies().unwrap().of(&"t".parse().unwrap()).retention;
    assert_eq!(
        (config.store().unwrap().to_string(), config.data_dir()),
        ("s3://b/kafka".into(), "/home/ada/state".into())
    );
    assert_eq!(
        (retention.age, retention.bytes),
        (Some(Duration::from_secs(7 * 86_400)), Some(1 << 30))
    );
    assert_eq!(config.serve.users[0].password.as_ref().unwrap().0, "p${x}$");

    for (line, expected) in [
        (
            "retention.ms = 604800000",
            "line 3: `retention.ms` is Kafka's spelling; write `retention`",
        ),
        ("'delete.retention.ms' = 1", "write `delete_retention`"),
        ("cleanup.policy = 'compact'", "write `cleanup`"),
        ("log.dirs = '/k'", "`log.dirs` is Kafka's spelling; write `log_dirs`"),
        ("retention_ms = 5", "the nearest here is `retention"),
        (
            "retention = 604800000",
            "line 3, retention: \"604800000\" is not a duration such as \"500ms\", \"10m\" or \"7d\": it has no unit",
        ),
        ("retention = '6M'", "minutes or months"),
        ("retention_bytes = '1G'", "binary to Java"),
        ("retention_bytes = '1Gb'", "could be bits"),
        ("retention_bytes = '1,500GB'", "without commas"),
        ("retention = '${UNSET}'", "line 3, retention: the variable UNSET is not set"),
        ("retention = '${7d'", "must begin a variable"),
    ] {
        let error = Config::parse_with(&format!("[[topics]]\nmatch = '*'\n{line}"), &variables)
            .unwrap_err()
            .to_string();
        assert!(error.contains(expected), "{line}: {error}");
    }
}

#[test]
fn a_rule_that_can_never_apply_is_an_error() {
    let parse = |patterns: &[&str]| {
        let rules = patterns.iter().map(|pattern| format!("[[topics]]\nmatch = '{pattern}'\n"));
        Config::parse(&rules.collect::<String>()).err().map(|error| error.to_string())
    };
    let infixes = Vec::from_iter(('a'..='x').map(|letter| format!("*{letter}{letter}-*")));
    let intricate = Vec::from_iter(infixes.iter().map(String::as_str).chain(["app.bb-c"]));
    for unreachable in [
        &["*", "users.*"][..],
        &["users.*", "users.eu"],
        &["a", "a"],
        &["a?", "b*", "{a1,b2}"],
        &["[a-m]*", "[!a-m]*", "x"],
        &["?*", "*"],
        &intricate,
    ] {
        let error = parse(unreachable).unwrap();
        let last = unreachable.last().unwrap();
        assert!(error.contains(&format!("{last:?}: an earlier rule matches")), "{error}");
    }
    for illegal in ["a, b", "^a.*$", "a|b", ""] {
        assert!(parse(&["x", illegal]).unwrap().contains("no legal topic name"), "{illegal}");
    }
    for reachable in
        [&["users.eu", "users.*", "*"][..], &["*.eu", "users.*"], &["a?", "a*"], &intricate[..24]]
    {
        assert_eq!(parse(reachable), None);
    }
    let appended = format!("{EXAMPLE}\n[[topics]]\nmatch = 'users.*'\nshred_by = 'key'");
    assert!(Config::parse(&appended).unwrap_err().to_string().contains("move it up"));
}

#[tokio::test]
async fn off_loopback_anonymous_clients_and_clear_passwords_each_need_consent() {
    let exposure = async |listen: &str, upstream: &str, more: &str| {
        let config =
            Config::parse(&format!("[serve]\nupstream = ['{upstream}:9092']\n{more}")).unwrap();
        let found = config.exposure(format!("{listen}:1").parse().unwrap()).await;
        found.ok().map(|it| (it.requires_login, it.refuses_passwords))
    };
    let tls = "tls = { cert_file = 'c', key_file = 'k' }";
    for (listen, upstream, more, expected) in [
        ("127.0.0.1", "127.0.0.1", "", Some((false, false))),
        ("127.0.0.1", "192.0.2.1", "", Some((false, true))),
        ("0.0.0.0", "127.0.0.1", "", None),
        ("0.0.0.0", "127.0.0.1", "allow_anonymous = true", Some((false, true))),
        ("0.0.0.0", "127.0.0.1", "allow_plaintext_passwords = true", Some((true, false))),
        ("0.0.0.0", "127.0.0.1", tls, Some((true, false))),
        ("0.0.0.0", "192.0.2.1", tls, None),
        ("0.0.0.0", "192.0.2.1", &format!("{tls}\nupstream_tls = {{}}"), Some((true, false))),
    ] {
        assert_eq!(exposure(listen, upstream, more).await, expected, "{listen} {upstream} {more}");
    }
    let users = |more: &str, listen: &str| {
        let config =
            Config::parse(&format!("[serve]\n{more}\n[[serve.users]]\nname = 'a'\npassword = 'b'"));
        config.unwrap().users(listen.parse().unwrap()).is_ok()
    };
    assert!(!users("", "0.0.0.0:1") && users("", "127.0.0.1:1"));
    assert!(users(tls, "0.0.0.0:1") && users("allow_plaintext_passwords = true", "0.0.0.0:1"));
}

#[test]
fn a_login_that_cannot_work_is_refused_with_its_remedy() {
    let oauth = "mechanism = 'OAUTHBEARER', client_id = 'id', client_secret = 'hunter2'";
    for (table, remedy) in [
        ("sasl = { mechanism = 'GSSAPI' }".to_owned(), "must be PLAIN, SCRAM-SHA-256"),
        ("sasl = { mechanism = 'plain', password = 'hunter2' }".into(), "needs a username"),
        ("sasl = { mechanism = 'PLAIN', username = 'u' }".into(), "password or password_file"),
        ("sasl = { mechanism = 'PLAIN', username = 'u', password_file = '/none' }".into(), "/none"),
        (
            "sasl = { mechanism = 'PLAIN', username = 'u', password = 'hunter2', scope = 's' }"
                .into(),
            "takes only",
        ),
        (format!("sasl = {{ {oauth} }}"), "either token_file, or token_url"),
        (format!("sasl = {{ {oauth}, token_url = 'http://192.0.2.1/token' }}"), "https://"),
        ("tls = { cert_file = 'me.pem' }".into(), "both cert_file and key_file"),
        ("security.protocol = 'SASL_SSL'".into(), "`tls` and `sasl` under [cluster]"),
    ] {
        let config = Config::parse(&format!("[cluster]\nbootstrap = ['127.0.0.1:1']\n{table}"));
        let message = config.and_then(|config| config.client()).err().unwrap().to_string();
        assert!(message.contains(remedy) && !message.contains("hunter2"), "{table}: {message}");
    }
}

#[test]
fn eviction_is_off_until_a_rule_sets_a_local_limit_and_the_other_defaults_to_the_archives() {
    let local = |keys: &str| {
        let config = Config::parse(&format!("[[topics]]\nmatch = '*'\n{keys}"))?;
        let found = config.policies()?.of(&"orders".parse().unwrap()).local_retention;
        Ok::<_, Error>((found.age.map(|age| age.as_secs() / 3600), found.bytes))
    };
    assert_eq!(local("retention = '1d'\nlocal_retention = 'forever'").unwrap(), (None, None));
    assert_eq!(local("local_retention = '6h'").unwrap(), (Some(6), None));
    assert_eq!(local("retention = '1d'\nlocal_retention_bytes = 5").unwrap(), (Some(24), Some(5)));
    for keys in [
        "retention = '1h'\nlocal_retention = '2h'",
        "retention_bytes = 1\nlocal_retention_bytes = 2",
    ] {
        assert!(local(keys).unwrap_err().to_string().contains("must not be"));
    }
}

#[test]
fn a_value_of_the_wrong_shape_is_not_quoted() {
    for (key, expected) in
        [("sasl", "a table"), ("bootstrap", "a list"), ("allow_plaintext_passwords", "a boolean")]
    {
        let error =
            Config::parse(&format!("[cluster]\n{key} = 'me:hunter2'")).err().unwrap().to_string();
        assert!(
            error.contains(&format!("line 2, {key}: expected {expected}"))
                && !error.contains("hunter2"),
            "{error}"
        );
    }
}
