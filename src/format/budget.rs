//! Memory that threads borrow for work that never waits for a client or a store.
//!
//! A thread holds at most one lease of a budget, and never across an `await`. So every holder is
//! running, and every waiter gets its turn.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

const LANE_BYTES: usize = 64 << 20;
/// Larger jobs have a lane of their own, so that they do not hold up the others.
pub const ORDINARY_JOB: usize = 16 << 20;

/// For decoders, encoders and their output, in the whole process. A holder waits for no other
/// budget.
pub static CODEC_MEMORY: BlockingBudget = BlockingBudget::new();

pub struct BlockingBudget {
    ordinary: Lane,
    large: Lane,
}

struct Lane {
    queue: Mutex<Queue>,
    changed: Condvar,
}

struct Queue {
    free: usize,
    next_ticket: u64,
    admitted: u64,
}

/// Borrowed bytes, given back when dropped.
pub struct BlockingLease<'a> {
    lane: &'a Lane,
    bytes: usize,
}

impl BlockingBudget {
    pub const fn new() -> Self {
        Self { ordinary: Lane::new(), large: Lane::new() }
    }

    /// Blocks, in order of arrival. A job that is larger than a lane has it alone.
    pub fn lease(&self, bytes: usize) -> BlockingLease<'_> {
        let lane = if bytes <= ORDINARY_JOB { &self.ordinary } else { &self.large };
        let bytes = bytes.min(LANE_BYTES);
        if bytes > 0 {
            let mut queue = lane.lock();
            let ticket = queue.next_ticket;
            queue.next_ticket += 1;
            let must_wait = |queue: &mut Queue| queue.admitted < ticket || queue.free < bytes;
            queue =
                lane.changed.wait_while(queue, must_wait).unwrap_or_else(PoisonError::into_inner);
            queue.free -= bytes;
            queue.admitted += 1;
            lane.wake(&queue);
        }
        BlockingLease { lane, bytes }
    }
}

impl Lane {
    const fn new() -> Self {
        let queue = Queue { free: LANE_BYTES, next_ticket: 0, admitted: 0 };
        Self { queue: Mutex::new(queue), changed: Condvar::new() }
    }

    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waking costs a system call even when nobody waits.
    fn wake(&self, queue: &Queue) {
        if queue.admitted < queue.next_ticket {
            self.changed.notify_all();
        }
    }
}

impl Drop for BlockingLease<'_> {
    fn drop(&mut self) {
        if self.bytes > 0 {
            let mut queue = self.lane.lock();
            queue.free += self.bytes;
            self.lane.wake(&queue);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_oversized_job_runs_alone_and_ordinary_ones_pass_it() {
        let budget = BlockingBudget::new();
        let first = budget.lease(usize::MAX);
        std::thread::scope(|scope| {
            let second = scope.spawn(|| drop(budget.lease(ORDINARY_JOB + 1)));
            while budget.large.lock().next_ticket < 2 {
                std::thread::yield_now();
            }
            drop(budget.lease(ORDINARY_JOB));
            assert_eq!(budget.large.lock().admitted, 1);
            drop(first);
            second.join().unwrap();
        });
        assert_eq!([budget.ordinary.lock().free, budget.large.lock().free], [LANE_BYTES; 2]);
    }
}
