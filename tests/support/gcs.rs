//! A stand-in for Google Cloud Storage, written from the documentation of its XML API, because no
//! emulator has generation preconditions, multipart uploads and the write limit.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::http::{Request, Response, Server, failure, header, reply, variables};

const TOKEN: &str = "frostline-test-token";
const MIN_PART_LEN: usize = 5 << 20;
/// Short, so that every test follows continuation tokens.
const PAGE_LEN: usize = 2;

pub struct Gcs {
    pub server: Server,
}

#[derive(Clone, Copy)]
pub struct Rules {
    pub versioned: bool,
    pub soft_deletes: bool,
    /// The least time between two changes to one object.
    pub write_interval: Duration,
}

impl Default for Rules {
    fn default() -> Self {
        Self { versioned: false, soft_deletes: false, write_interval: Duration::from_secs(1) }
    }
}

impl Gcs {
    pub fn start(rules: Rules) -> Self {
        let mut bucket = Bucket { rules, ..Bucket::default() };
        Self { server: Server::start(move |request| bucket.answer(request)) }
    }

    pub fn url(&self, prefix: &str) -> String {
        format!("gs://archive/{prefix}")
    }

    pub fn variables(&self) -> Vec<(String, String)> {
        Self::variables_for(&self.server.url)
    }

    pub fn variables_for(endpoint: &str) -> Vec<(String, String)> {
        variables(&[
            ("GOOGLE_BASE_URL", endpoint),
            ("GOOGLE_ALLOW_HTTP", "true"),
            ("GOOGLE_BEARER_TOKEN", TOKEN),
        ])
    }

    /// How many writes came too soon after another.
    pub fn throttled(&self) -> usize {
        self.server.seen().iter().filter(|(_, status)| *status == 429).count()
    }
}

#[derive(Clone)]
struct Object {
    data: Bytes,
    generation: u64,
    modified: jiff::Timestamp,
}

#[derive(Default)]
struct Bucket {
    rules: Rules,
    live: BTreeMap<String, Object>,
    noncurrent: HashMap<(String, u64), Object>,
    changed: HashMap<String, Instant>,
    /// Parts by number, for each name and upload id.
    uploads: HashMap<(String, String), HashMap<u32, Bytes>>,
    counter: u64,
}

type Query = HashMap<String, String>;

impl Bucket {
    fn answer(&mut self, request: &Request) -> Response {
        if header(request, "authorization") != Some(&format!("Bearer {TOKEN}")) {
            return failure(401, "AuthenticationRequired");
        }
        let query = request.uri().query().unwrap_or_default().as_bytes();
        let query: Query = url::form_urlencoded::parse(query).into_owned().collect();
        let path = object_store::path::Path::from_url_path(request.uri().path()).unwrap();
        let (bucket, name) = path.as_ref().split_once('/').unwrap_or((path.as_ref(), ""));
        let upload = query.get("uploadId").map(|id| (name.to_owned(), id.clone()));
        match (request.method().as_str(), upload) {
            ("GET", None) if path.as_ref() == "storage/v1/b/archive/o" => {
                self.list_soft_deleted(&query)
            }
            _ if bucket != "archive" => failure(404, "NoSuchBucket"),
            (_, Some(upload)) if !self.uploads.contains_key(&upload) => {
                failure(404, "NoSuchUpload")
            }
            ("PUT", Some(upload)) => {
                let number = query["partNumber"].parse().unwrap();
                let part = request.body();
                self.uploads.get_mut(&upload).unwrap().insert(number, part.clone());
                reply(200, &[("etag", &e_tag(part))], "")
            }
            ("POST", Some(upload)) => self.complete(&upload, request),
            ("DELETE", Some(upload)) => {
                self.uploads.remove(&upload);
                reply(204, &[], "")
            }
            ("POST", None) if query.contains_key("uploads") => {
                self.counter += 1;
                self.uploads.insert((name.to_owned(), self.counter.to_string()), HashMap::new());
                document("InitiateMultipartUploadResult", tag("UploadId", self.counter))
            }
            ("GET", None) if name.is_empty() => self.list(&query),
            ("GET", None) => self.get(name, &query, request),
            ("PUT", None) => self.change(name, Some(request.body().clone()), request),
            ("DELETE", None) => self.change(name, None, request),
            _ => failure(405, "MethodNotAllowed"),
        }
    }

    fn change(&mut self, name: &str, data: Option<Bytes>, request: &Request) -> Response {
        // The real service, too, can answer 429 to a write whose precondition would have failed.
        if self.changed.get(name).is_some_and(|at| at.elapsed() < self.rules.write_interval) {
            return failure(429, "SlowDown");
        }
        let current = self.live.get(name).map_or(0, |object| object.generation);
        let expected = header(request, "x-goog-if-generation-match");
        if expected.is_some_and(|expected| expected != current.to_string()) {
            return failure(412, "PreconditionFailed");
        }
        match self.live.remove(name) {
            None if data.is_none() => return failure(404, "NoSuchKey"),
            Some(old) if self.rules.versioned || self.rules.soft_deletes => {
                self.noncurrent.insert((name.to_owned(), old.generation), old);
            }
            _ => {}
        }
        self.changed.insert(name.to_owned(), Instant::now());
        let Some(data) = data else { return reply(204, &[], "") };
        self.counter += 1;
        let object = Object { data, generation: self.counter, modified: jiff::Timestamp::now() };
        self.live.insert(name.to_owned(), object.clone());
        object.reply(200, &[], Bytes::new())
    }

    fn complete(&mut self, upload: &(String, String), request: &Request) -> Response {
        let list = str::from_utf8(request.body()).unwrap();
        let mut data = Vec::new();
        let mut last_number = 0;
        let mut last_len = MIN_PART_LEN;
        for entry in list.split("<Part>").skip(1) {
            let field = |tag| entry.split_once(tag).unwrap().1.split('<').next().unwrap();
            let number = field("<PartNumber>").parse().unwrap();
            let part = self.uploads[upload].get(&number);
            match part.filter(|part| e_tag(part) == field("<ETag>")) {
                None => return failure(400, "InvalidPart"),
                Some(_) if number <= last_number => return failure(400, "InvalidPartOrder"),
                Some(_) if last_len < MIN_PART_LEN => return failure(400, "InvalidArgument"),
                Some(part) => {
                    data.extend_from_slice(part);
                    last_number = number;
                    last_len = part.len();
                }
            }
        }
        let written = self.change(&upload.0, Some(data.into()), request);
        if !written.status().is_success() {
            return written;
        }
        self.uploads.remove(upload);
        let e_tag = tag("ETag", written.headers()["etag"].to_str().unwrap());
        written.map(|_| tag("CompleteMultipartUploadResult", e_tag).into())
    }

    fn get(&self, name: &str, query: &Query, request: &Request) -> Response {
        let live = self.live.get(name);
        let found = match query.get("generation").map(|number| number.parse().unwrap()) {
            None => live,
            Some(number) => live.filter(|object| object.generation == number).or(self
                .noncurrent
                .get(&(name.to_owned(), number))
                .filter(|_| self.rules.versioned)),
        };
        let Some(object) = found else { return failure(404, "NoSuchKey") };
        let Some(range) = header(request, "range") else {
            return object.reply(200, &[], object.data.clone());
        };
        let (first, last) = range.strip_prefix("bytes=").unwrap().split_once('-').unwrap();
        let first = first.parse::<usize>().unwrap();
        let len = object.data.len();
        if first >= len {
            return failure(416, "InvalidRange");
        }
        let last = last.parse().unwrap_or(len).min(len - 1);
        let range = format!("bytes {first}-{last}/{len}");
        object.reply(206, &[("content-range", &range)], object.data.slice(first..=last))
    }

    /// The only request of the JSON API that this stand-in answers.
    fn list_soft_deleted(&self, query: &Query) -> Response {
        if !self.rules.soft_deletes || query["softDeleted"] != "true" {
            return reply(400, &[], r#"{"error": {"code": 400}}"#);
        }
        let names = self.noncurrent.keys().filter(|(name, _)| name.starts_with(&query["prefix"]));
        let items = Vec::from_iter(names.map(|(name, _)| serde_json::json!({ "name": name })));
        reply(200, &[], serde_json::json!({ "items": items }).to_string())
    }

    fn list(&self, query: &Query) -> Response {
        let parameter = |name| query.get(name).map_or("", String::as_str);
        let prefix = parameter("prefix");
        let mut entries = BTreeMap::new();
        for (name, object) in self.live.iter().filter(|it| it.0.as_str() > parameter("start-after"))
        {
            let Some(rest) = name.strip_prefix(prefix) else { continue };
            match query.get("delimiter").and_then(|delimiter| rest.find(delimiter)) {
                Some(at) => {
                    let common = &name[..=prefix.len() + at];
                    entries.insert(common, tag("CommonPrefixes", tag("Prefix", common)));
                }
                None => {
                    let fields = tag("Key", name)
                        + &tag("LastModified", object.modified)
                        + &tag("ETag", e_tag(&object.data))
                        + &tag("Size", object.data.len());
                    entries.insert(name, tag("Contents", fields));
                }
            }
        }
        let mut rest = entries.split_off(parameter("continuation-token")).into_iter();
        let page: String = rest.by_ref().take(PAGE_LEN).map(|(_, entry)| entry).collect();
        let next = rest.next().map(|(name, _)| tag("NextContinuationToken", name));
        let truncated = tag("IsTruncated", next.is_some());
        document("ListBucketResult", truncated + &next.unwrap_or_default() + &page)
    }
}

impl Object {
    fn reply(&self, status: u16, more: &[(&str, &str)], body: Bytes) -> Response {
        let modified = self.modified.strftime("%a, %d %b %Y %H:%M:%S GMT").to_string();
        let e_tag = e_tag(&self.data);
        let generation = self.generation.to_string();
        let headers =
            [("etag", &*e_tag), ("x-goog-generation", &generation), ("last-modified", &modified)];
        reply(status, &[&headers, more].concat(), body)
    }
}

fn e_tag(data: &[u8]) -> String {
    format!("\"{:08x}\"", crc_fast::crc32_iscsi(data))
}

fn tag(name: &str, contents: impl std::fmt::Display) -> String {
    format!("<{name}>{contents}</{name}>")
}

fn document(root: &str, contents: String) -> Response {
    reply(200, &[("content-type", "application/xml")], tag(root, contents))
}
