//! Uploading a log dir to MinIO.

use crate::bare::{self, Checksums};
use crate::data::{Data, segment_bytes};
use crate::measure::{Round, Sample, alternate};
use crate::minio::{BUCKET, Store};
use crate::product::{self, IMPORT, offload_config};
use crate::report::{self, Bound, Target, speedup};
use crate::settings::size;
use crate::support::logs::files;

enum Uploader {
    Frostline,
    Bare,
    Mc,
}

pub fn run() -> Vec<Target> {
    println!(
        "The same files go from the page cache to a new MinIO in each run, and are read back and \
         compared afterwards. The bare upload has the product's settings: unsigned payload, \
         CRC64NVME, parts of 8 MiB, 4 at once. `mc` has its defaults. The warm-up is an eighth of \
         the size.\n"
    );
    let [small, full] = [size() / 8, size()].map(|bytes| {
        let log_dir = Data::new(4, bytes).log_dir(segment_bytes());
        let segments = files(log_dir.path(), "log");
        (Checksums::of_files(&segments), segments, log_dir)
    });
    let uploaders = [Uploader::Frostline, Uploader::Bare, Uploader::Mc];
    let [ours, bare, mc] = alternate(uploaders, |uploader, round| {
        let (contents, segments, log_dir) = if round == Round::WarmUp { &small } else { &full };
        // MinIO frees deleted objects minutes later, which would fall into another's run.
        let store = Store::start();
        let frostline = store.frostline();
        let client = store.client(BUCKET, store.minio.port);
        let servers = [store.measured];
        let bytes = contents.bytes();
        let sample = match uploader {
            Uploader::Frostline => Sample::of_command(product::NAME, &servers, bytes, || {
                frostline.spawn(IMPORT, &offload_config(log_dir.path()))
            }),
            Uploader::Bare => Sample::of(&servers, || {
                bare::upload(&client, segments);
                bytes
            }),
            Uploader::Mc => Sample::of_command("mc", &servers, bytes, || {
                let from = log_dir.path().as_os_str();
                let to = format!("local/{BUCKET}/");
                store.mc(&["cp".as_ref(), "--recursive".as_ref(), from, to.as_ref()])
            }),
        };
        let stored = bare::download(&client, &bare::segments(&client));
        assert_eq!(&stored, contents, "the bucket differs from the files");
        sample
    });
    report::contestants(&[
        ("`frostline offload`", &ours),
        ("Bare multipart upload", &bare),
        ("`mc cp`", &mc),
    ]);
    vec![
        Target::new("Offload, to a bare upload", speedup(&ours, &bare), "x", Bound::AtLeast(0.9)),
        Target::new("Offload, to `mc cp`", speedup(&ours, &mc), "x", Bound::Above(1.0)),
    ]
}
