//! `frostline demo`

use super::output::print_line;
use crate::app::demo::{Demo, RECORDS, TOPIC, TierContents};
use crate::base::Result;
use crate::base::words::count;
use crate::config::Size;
use crate::format::{Offset, describe_offsets};

const BAR_CELLS: i64 = 40;

pub async fn run() -> Result<()> {
    let mut demo = Demo::start().await?;
    demo.produce().await?;
    print_line(format_args!(
        "1. Produced {RECORDS} records to `{TOPIC}`, in segments of 512 KiB."
    ))?;

    let (bucket, local) = demo.wait_for_eviction().await?;
    print_line("2. Offloaded the closed segments, and evicted the oldest from the local disk:\n")?;
    print_tier("bucket", &bucket)?;
    print_tier("local ", &local)?;

    demo.replay().await?;
    print_line(format_args!(
        "\n3. Replayed from offset 0 over Kafka's protocol. All {RECORDS} records match, {} of them from the bucket.",
        local.offsets.start
    ))?;
    print_line("\nFor a log of your own on 127.0.0.1:9092, run `frostline run`.")?;
    demo.finish().await
}

fn print_tier(name: &str, TierContents { offsets, segments, bytes }: &TierContents) -> Result<()> {
    let holds = |cell| offsets.contains(&Offset(cell * RECORDS / BAR_CELLS));
    let bar: String = (0..BAR_CELLS).map(|cell| if holds(cell) { '#' } else { '.' }).collect();
    print_line(format_args!(
        "   {name}  {bar}  {}, {}, {}",
        describe_offsets(offsets),
        count(*segments, "segment"),
        Size(*bytes)
    ))
}
