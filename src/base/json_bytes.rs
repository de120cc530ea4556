//! A user's bytes in JSON.

use base64::display::Base64Display;
use base64::engine::general_purpose::STANDARD;
use serde::{Serialize, Serializer};

/// Serializes UTF-8 as a string, and other bytes as `{"base64": …}`.
pub struct JsonBytes<'a>(pub &'a [u8]);

impl Serialize for JsonBytes<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match str::from_utf8(self.0) {
            Ok(text) => out.serialize_str(text),
            Err(_) => {
                let encoded = Base64Display::new(self.0, &STANDARD);
                out.collect_map([("base64", format_args!("{encoded}"))])
            }
        }
    }
}
