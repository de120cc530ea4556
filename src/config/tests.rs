use std::time::Duration;

use super::*;

const EXAMPLE: &str = include_str!("../../config.example.toml");

fn complaint(text: &str) -> String {
    let checked = Config::parse(text).and_then(|config| {
        config.relay()?;
        config.authenticator("192.0.2.1:9092".parse().unwrap())?;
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
fn the_examples_optional_keys_are_real() {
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
    for (text, expected) in [
        (
            "[offload]\nmax_lagg = '1s'".to_owned(),
            "line 2: unknown key `max_lagg`; the nearest here is `max_lag`",
        ),
        ("[offload]\nmax_lag = 600".to_owned(), "line 2, max_lag: \"600\" is not a duration"),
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
        assert!(complaint(&text).contains(expected), "{text}: {}", complaint(&text));
    }
}

#[test]
fn a_password_never_shows() {
    for line in
        ["password = 271828", "password = 'x271828", "password = x271828", "pasword = '271828'"]
    {
        assert!(
            !complaint(&format!("[[serve.users]]\nname = 'a'\n{line}")).contains("271828"),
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
fn values_read_as_people_write_them() {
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
