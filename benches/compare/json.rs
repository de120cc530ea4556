//! Generated order events: the keys repeat, and the ids, times and amounts do not.

use rand::seq::IndexedRandom;
use rand::{random, random_range, rng};

const STATES: [&str; 5] = ["created", "paid", "packed", "shipped", "delivered"];
const CITIES: [&str; 6] = ["Lisbon", "Osaka", "Toronto", "Nairobi", "Hamburg", "Santiago"];
const GOODS: [&str; 8] =
    ["kettle", "lamp", "notebook", "cable", "blanket", "speaker", "mug", "chair"];

#[derive(Default)]
pub struct Events {
    sequence: u64,
    millis: u64,
}

fn any(words: &[&'static str]) -> &'static str {
    words.choose(&mut rng()).expect("some words")
}

fn item() -> String {
    format!(
        r#"{{"sku":"SKU-{:05}","name":"{}","quantity":{},"unit_price":{}.{:02},"currency":"EUR"}},"#,
        random_range(0..20_000),
        any(&GOODS),
        random_range(1..5),
        random_range(1..200),
        random_range(0..100),
    )
}

impl Events {
    /// An event with as many items as fit, and spaces up to `len` bytes.
    pub fn next(&mut self, len: usize) -> String {
        self.sequence += 1;
        self.millis += random_range(0..40);
        let mut event = format!(
            r#"{{"event_id":"{:032x}","type":"order.{}","sequence":{},"timestamp":{},"customer":{{"id":{},"city":"{}"}},"items":["#,
            random::<u128>(),
            any(&STATES),
            self.sequence,
            1_798_000_000_000 + self.millis,
            random_range(0..1_000_000),
            any(&CITIES),
        );
        while let Some(item) = Some(item()).filter(|item| event.len() + item.len() < len) {
            event += &item;
        }
        format!("{:len$}", format!("{}]}}", event.trim_end_matches(',')))
    }
}
