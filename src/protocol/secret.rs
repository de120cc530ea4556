//! Passwords and tokens, and the files that hold them.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Deserializer};

use crate::base::{Error, IoContext, Result, blocking};

/// Far above any password or token.
const MAX_FILE_LEN: u64 = 64 << 10;

/// Text that never shows in a log or an error.
#[derive(Clone)]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("(secret)")
    }
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let unquoted = |_| serde::de::Error::custom("a password must be a quoted string");
        String::deserialize(input).map(Self).map_err(unquoted)
    }
}

impl Secret {
    /// The file's one line, without the byte order mark and the line end that editors add.
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        blocking(|| File::open(path)?.take(MAX_FILE_LEN + 1).read_to_end(&mut bytes))
            .doing("read", path)?;
        let text = str::from_utf8(&bytes).unwrap_or("\0");
        let line = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
        let fault = match line {
            _ if bytes.len() as u64 > MAX_FILE_LEN => "it is over 64 KiB",
            _ if line.contains('\0') => "it is not UTF-8 text",
            _ if line.contains('\n') => "it has several lines",
            "" => "it is empty",
            _ => return Ok(Self(line.to_owned())),
        };
        Err(Error::usage(fault).at(path.display()).remedy("put the secret alone on one line"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_as_editors_save_it_gives_the_same_secret_or_the_cause() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let read = |bytes: &[u8]| {
            std::fs::write(&file, bytes).unwrap();
            Secret::read(file.path()).map(|secret| secret.0).map_err(|error| error.to_string())
        };
        for text in ["pä ss", "pä ss\n", "pä ss\r\n\r\n", "\u{feff}pä ss\n"] {
            assert_eq!(read(text.as_bytes()).unwrap(), "pä ss");
        }
        for (bytes, cause) in [
            (&b"\n"[..], "empty"),
            (b"user\nhunter2\n", "several lines"),
            (b"\xff\xfeh\0u\0", "not UTF-8"),
            (&[b'x'; 70_000], "over 64 KiB"),
        ] {
            let message = read(bytes).unwrap_err();
            assert!(message.contains(cause) && !message.contains("hunter2"), "{message}");
        }
    }
}
