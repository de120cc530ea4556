//! A certificate's subject, and the patterns that choose subjects. Both are written as Kafka writes
//! a principal (RFC 2253), which lists the attributes from last to first.

use std::fmt::{self, Write};
use std::str::FromStr;

use serde::Deserialize;
use x509_parser::asn1_rs::{Tag, ToDer};
use x509_parser::x509::{AttributeTypeAndValue, X509Name};

use crate::base::{Error, Result};

/// The attributes that Kafka names, by object identifier. It writes the others as numbers.
const KAFKAS_NAMES: &[(&str, &str)] = &[
    ("2.5.4.3", "CN"),
    ("2.5.4.6", "C"),
    ("2.5.4.7", "L"),
    ("2.5.4.8", "ST"),
    ("2.5.4.9", "STREET"),
    ("2.5.4.10", "O"),
    ("2.5.4.11", "OU"),
    ("0.9.2342.19200300.100.1.1", "UID"),
    ("0.9.2342.19200300.100.1.25", "DC"),
];
/// Further names that a pattern may use, as openssl and keytool print them.
const OTHER_NAMES: &[(&str, &str)] = &[
    ("1.2.840.113549.1.9.1", "EMAILADDRESS"),
    ("2.5.4.4", "SN"),
    ("2.5.4.4", "SURNAME"),
    ("2.5.4.5", "SERIALNUMBER"),
    ("2.5.4.12", "T"),
    ("2.5.4.12", "TITLE"),
    ("2.5.4.13", "DESCRIPTION"),
    ("2.5.4.15", "BUSINESSCATEGORY"),
    ("2.5.4.17", "POSTALCODE"),
    ("2.5.4.42", "GIVENNAME"),
    ("2.5.4.42", "GN"),
    ("2.5.4.43", "INITIALS"),
    ("2.5.4.46", "DNQUALIFIER"),
    ("2.5.4.97", "ORGANIZATIONIDENTIFIER"),
];

#[derive(Clone, Debug)]
struct Attribute {
    id: String,
    /// `None` unless the value is a string.
    text: Option<String>,
    /// The value's encoding, after a `#`.
    hex: String,
}

impl Attribute {
    fn of(attribute: &AttributeTypeAndValue) -> Self {
        let value = attribute.attr_value();
        let text = match value.tag() {
            Tag::T61String => Some(value.data.iter().map(|&byte| char::from(byte)).collect()),
            _ => attribute.as_str().ok().map(str::to_owned),
        };
        let encoded = value.to_der_vec().unwrap_or_default();
        let hex = encoded.iter().fold("#".to_owned(), |hex, byte| hex + &format!("{byte:02x}"));
        Self { id: attribute.attr_type().to_id_string(), text, hex }
    }
}

impl fmt::Display for Attribute {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = KAFKAS_NAMES.iter().find(|(id, _)| *id == self.id).map(|(_, name)| *name);
        write!(out, "{}=", name.unwrap_or(&self.id))?;
        let is_plain = |text: &&String| {
            name.is_some() && text.trim() == *text && !text.contains(char::is_control)
        };
        let Some(text) = self.text.as_ref().filter(is_plain) else {
            return out.write_str(&self.hex);
        };
        for character in text.chars() {
            if ",+\"\\<>;=#*".contains(character) {
                out.write_char('\\')?;
            }
            out.write_char(character)?;
        }
        Ok(())
    }
}

/// Whom a certificate was issued to.
#[derive(Clone, Debug)]
pub struct Subject {
    /// As it is in the certificate.
    pub der: Vec<u8>,
    /// A group is usually one attribute. Several are joined by `+`, and have no order.
    groups: Vec<Vec<Attribute>>,
}

impl Subject {
    pub(super) fn of(name: &X509Name) -> Self {
        let mut groups =
            Vec::from_iter(name.iter_rdn().map(|it| it.iter().map(Attribute::of).collect()));
        groups.reverse();
        Self { der: name.as_raw().to_vec(), groups }
    }
}

/// As a pattern that matches this subject alone. That is Kafka's principal too, unless a value has a
/// star, a control character or a space at its end.
impl fmt::Display for Subject {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |group: &Vec<Attribute>| {
            Vec::from_iter(group.iter().map(Attribute::to_string)).join("+")
        };
        out.write_str(&Vec::from_iter(self.groups.iter().map(show)).join(","))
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
    id: String,
    value: ValuePattern,
}

impl AttributePattern {
    fn matches(&self, attribute: &Attribute) -> bool {
        let has_value = match (&self.value, &attribute.text) {
            (ValuePattern::Hex(hex), _) => hex.eq_ignore_ascii_case(&attribute.hex),
            (ValuePattern::Text(parts), Some(text)) => matches_with_stars(parts, text).is_some(),
            (ValuePattern::Text(_), None) => false,
        };
        has_value && self.id == attribute.id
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
pub struct SubjectPattern(Option<Vec<Vec<AttributePattern>>>);

impl SubjectPattern {
    pub fn matches(&self, subject: &Subject) -> bool {
        let Some(groups) = &self.0 else { return !subject.groups.is_empty() };
        let matches = |(patterns, group): (&Vec<AttributePattern>, &Vec<Attribute>)| {
            let mut group = Vec::from_iter(group);
            group.sort_by_key(|attribute| &attribute.id);
            patterns.len() == group.len()
                && patterns.iter().zip(group).all(|(it, attribute)| it.matches(attribute))
        };
        groups.len() == subject.groups.len() && groups.iter().zip(&subject.groups).all(matches)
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

fn id_of(name: &str) -> Option<String> {
    let name = name.trim().to_uppercase();
    let number = name.strip_prefix("OID.").unwrap_or(&name);
    let is_number =
        number.contains('.') && number.chars().all(|it| it.is_ascii_digit() || it == '.');
    let named = KAFKAS_NAMES.iter().chain(OTHER_NAMES).find(|(_, known)| *known == name);
    named.map(|(id, _)| *id).or(is_number.then_some(number)).map(str::to_owned)
}

/// The error is the text from where it is not understood.
fn parse_groups(mut text: &str) -> Result<Vec<Vec<AttributePattern>>, &str> {
    let mut groups = Vec::new();
    let mut group = Vec::new();
    loop {
        let (name, rest) = text.split_once('=').ok_or(text)?;
        let (id, (value, separator, rest)) = id_of(name).zip(parse_value(rest)).ok_or(text)?;
        group.push(AttributePattern { id, value });
        if separator != Some('+') {
            group.sort_by(|left, right| left.id.cmp(&right.id));
            groups.push(std::mem::take(&mut group));
        }
        if separator.is_none() {
            return Ok(groups);
        }
        text = rest;
    }
}

impl FromStr for SubjectPattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        match text.strip_prefix("User:").or(text.strip_prefix("subject=")).unwrap_or(text) {
            "*" => Ok(Self(None)),
            text => parse_groups(text).map(|groups| Self(Some(groups))).map_err(|rest| {
                Error::usage(format_args!("cannot read a subject from {rest:.80?} on")).remedy(
                    "write it as Kafka does, such as \"CN=billing-*,O=Example\", with a backslash before \
                     a comma in a value, and a rare attribute by its number",
                )
            }),
        }
    }
}

impl TryFrom<String> for SubjectPattern {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}
