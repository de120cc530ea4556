//! A certificate's subject, and the patterns that choose subjects. Both are written as Kafka writes
//! a principal (RFC 2253), which lists the attributes from last to first.

use std::fmt::{self, Write};
use std::str::FromStr;

use serde::Deserialize;
use x509_parser::asn1_rs::{Tag, ToDer};
use x509_parser::x509::{AttributeTypeAndValue, X509Name};

use crate::base::{Error, Result};

/// The attributes that have names, by object identifier.
const NAMES: &[(&str, &str)] = &[
    ("2.5.4.3", "CN"),
    ("2.5.4.5", "SERIALNUMBER"),
    ("2.5.4.6", "C"),
    ("2.5.4.7", "L"),
    ("2.5.4.8", "ST"),
    ("2.5.4.9", "STREET"),
    ("2.5.4.10", "O"),
    ("2.5.4.11", "OU"),
    ("0.9.2342.19200300.100.1.1", "UID"),
    ("0.9.2342.19200300.100.1.25", "DC"),
    ("1.2.840.113549.1.9.1", "EMAILADDRESS"),
];

fn name_of(id: String) -> String {
    NAMES.iter().find(|(known, _)| *known == id).map_or(id, |(_, name)| (*name).to_owned())
}

#[derive(Clone, Debug)]
struct Attribute {
    /// Whether it is joined to the one before by `+`, and not by a comma.
    is_joined: bool,
    name: String,
    /// `None` unless the value is a string.
    text: Option<String>,
    /// The value's encoding, after a `#`.
    hex: String,
}

impl Attribute {
    fn of(attribute: &AttributeTypeAndValue, is_joined: bool) -> Self {
        let value = attribute.attr_value();
        let text = match value.tag() {
            Tag::T61String => Some(value.data.iter().map(|&byte| char::from(byte)).collect()),
            _ => attribute.as_str().ok().map(str::to_owned),
        };
        let encoded = value.to_der_vec().unwrap_or_default();
        let hex = encoded.iter().fold("#".to_owned(), |hex, byte| hex + &format!("{byte:02x}"));
        Self { is_joined, name: name_of(attribute.attr_type().to_id_string()), text, hex }
    }
}

/// Whom a certificate was issued to.
#[derive(Clone, Debug)]
pub struct Subject {
    /// As it is in the certificate.
    pub der: Vec<u8>,
    attributes: Vec<Attribute>,
}

impl Subject {
    pub(super) fn of(name: &X509Name) -> Self {
        let groups = Vec::from_iter(name.iter_rdn()).into_iter().rev();
        let attributes = groups.flat_map(|group| {
            group.iter().enumerate().map(|(nth, attribute)| Attribute::of(attribute, nth > 0))
        });
        Self { der: name.as_raw().to_vec(), attributes: attributes.collect() }
    }
}

/// As a pattern that matches this subject alone.
impl fmt::Display for Subject {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (nth, Attribute { is_joined, name, text, hex }) in self.attributes.iter().enumerate() {
            let separator = if *is_joined { "+" } else { "," };
            write!(out, "{}{name}=", if nth == 0 { "" } else { separator })?;
            let is_plain =
                |text: &&String| text.trim() == *text && !text.contains(char::is_control);
            let Some(text) = text.as_ref().filter(is_plain) else {
                out.write_str(hex)?;
                continue;
            };
            for character in text.chars() {
                if ",+\"\\<>;*#".contains(character) {
                    out.write_char('\\')?;
                }
                out.write_char(character)?;
            }
        }
        Ok(())
    }
}

#[derive(Clone, Debug)]
enum ValuePattern {
    /// The texts between the stars.
    Text(Vec<String>),
    Hex(String),
}

#[derive(Clone, Debug)]
struct AttributePattern {
    is_joined: bool,
    name: String,
    value: ValuePattern,
}

impl AttributePattern {
    fn matches(&self, attribute: &Attribute) -> bool {
        let has_value = match (&self.value, &attribute.text) {
            (ValuePattern::Hex(hex), _) => hex.eq_ignore_ascii_case(&attribute.hex),
            (ValuePattern::Text(parts), Some(text)) => matches_with_stars(parts, text).is_some(),
            (ValuePattern::Text(_), None) => false,
        };
        has_value && (self.is_joined, &self.name) == (attribute.is_joined, &attribute.name)
    }
}

fn matches_with_stars(parts: &[String], text: &str) -> Option<()> {
    let (first, later) = parts.split_first()?;
    let rest = text.strip_prefix(first)?;
    let Some((last, between)) = later.split_last() else { return rest.is_empty().then_some(()) };
    let rest = rest.strip_suffix(last)?;
    between.iter().try_fold(rest, |rest, part| Some(rest.split_once(part)?.1)).map(drop)
}

/// A subject in which `*` stands for any text within one value. So a value that has a comma, or one
/// more attribute, cannot pass for another subject. `*` alone matches every subject that is not empty.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct SubjectPattern(Option<Vec<AttributePattern>>);

impl SubjectPattern {
    pub fn matches(&self, subject: &Subject) -> bool {
        let Some(patterns) = &self.0 else { return !subject.attributes.is_empty() };
        patterns.len() == subject.attributes.len()
            && patterns.iter().zip(&subject.attributes).all(|(pattern, it)| pattern.matches(it))
    }
}

/// Reads a value. Returns it, the separator after it if any, and the rest.
fn parse_value(text: &str) -> Option<(ValuePattern, Option<char>, &str)> {
    let text = text.trim_start();
    let mut characters = text.chars();
    let mut parts = vec![String::new()];
    let mut is_quoted = false;
    let separator = loop {
        match characters.next() {
            None if is_quoted => return None,
            separator @ (None | Some(',' | '+')) if !is_quoted => break separator,
            Some('"') => is_quoted = !is_quoted,
            Some('*') => parts.push(String::new()),
            Some('\\') => {
                parts.last_mut()?.push(characters.next().filter(|it| !it.is_alphanumeric())?)
            }
            other => parts.last_mut()?.push(other?),
        }
    };
    let last = parts.last_mut()?;
    last.truncate(last.trim_end().len());
    let value = match text.starts_with('#') {
        true => ValuePattern::Hex(parts.join("*")),
        false => ValuePattern::Text(parts),
    };
    Some((value, separator, characters.as_str()))
}

fn parse_attributes(mut text: &str) -> Option<Vec<AttributePattern>> {
    let mut attributes = Vec::new();
    let mut is_joined = false;
    loop {
        let (name, rest) = text.split_once('=')?;
        let name = name.trim().to_uppercase();
        let is_id = name.contains('.') && name.chars().all(|it| it.is_ascii_digit() || it == '.');
        (is_id || NAMES.iter().any(|(_, known)| *known == name)).then_some(())?;
        let (value, separator, rest) = parse_value(rest)?;
        attributes.push(AttributePattern { is_joined, name: name_of(name), value });
        let Some(separator) = separator else { return Some(attributes) };
        (is_joined, text) = (separator == '+', rest);
    }
}

impl FromStr for SubjectPattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        match text.strip_prefix("User:").unwrap_or(text) {
            "*" => Ok(Self(None)),
            text => {
                parse_attributes(text).map(|attributes| Self(Some(attributes))).ok_or_else(|| {
                    Error::usage(
                        "expected a subject as Kafka writes it, such as \"CN=billing-*,O=Example\"",
                    )
                    .remedy("`openssl x509 -noout -subject -nameopt RFC2253,-esc_msb` prints one")
                })
            }
        }
    }
}

impl TryFrom<String> for SubjectPattern {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}
