//! Which old versions of the cluster's metadata are kept. No I/O.

use crate::base::Timestamp;

const HOUR_MILLIS: i64 = 3_600_000;
const DAY_MILLIS: i64 = 24 * HOUR_MILLIS;
/// These stay whatever their age, so that metadata which seldom changes is never thinned.
const NEWEST_KEPT: usize = 100;

/// Those of `versions`, which are in order, that may go. Every version stays for a day, each hour's
/// last for thirty days, and each day's last for good.
pub fn surplus(versions: &[Timestamp], now: Timestamp) -> Vec<Timestamp> {
    let older = versions.windows(2).take(versions.len().saturating_sub(NEWEST_KEPT));
    let surplus = older.filter(|pair| {
        let period = match now.0.saturating_sub(pair[1].0) / DAY_MILLIS {
            ..1 => return false,
            1..30 => HOUR_MILLIS,
            30.. => DAY_MILLIS,
        };
        pair[0].0 / period == pair[1].0 / period
    });
    surplus.map(|pair| pair[0]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_each_minute_is_thinned_to_hours_and_then_to_days() {
        let days = |count: i64| Timestamp(count * DAY_MILLIS);
        let all = Vec::from_iter((0..40 * 1440).map(|minute| Timestamp(minute * 60_000)));
        let gone = surplus(&all, days(40));
        let kept = |from, to| {
            let within = all.iter().filter(|time| (days(from)..days(to)).contains(time));
            within.filter(|time| gone.binary_search(time).is_err()).count()
        };
        assert_eq!([kept(0, 10), kept(10, 39), kept(39, 40)], [10, 29 * 24, 1440]);
        assert_eq!(surplus(&all[..NEWEST_KEPT], days(4000)), []);
    }
}
