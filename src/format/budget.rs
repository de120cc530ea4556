//! A memory budget for CPU work, such as compression, that never waits for a client or a store.
//!
//! A thread holds at most one lease of a budget, and never across an `await`. So every holder is
//! running and will give its lease back, and waiters cannot deadlock.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

const POOL_BYTES: usize = 64 << 20;
/// The most bytes that count as an ordinary job. Larger jobs have a pool of their own, so that they
/// do not hold up the others.
pub const ORDINARY_JOB_BYTES: usize = 16 << 20;

/// The process's budget for decoders, encoders and their output. A holder must not wait for any
/// other budget.
pub static CODEC_MEMORY: BlockingBudget = BlockingBudget::new();

/// Like `MemoryBudget`, but blocks the thread while it waits.
pub struct BlockingBudget {
    ordinary: Pool,
    large: Pool,
}

struct Pool {
    state: Mutex<PoolState>,
    changed: Condvar,
}

/// Each caller takes a ticket, and tickets are admitted in order.
struct PoolState {
    free: usize,
    next_ticket: u64,
    /// How many tickets have got their lease.
    admitted: u64,
}

/// Borrowed bytes, given back when dropped.
pub struct BlockingLease<'a> {
    pool: &'a Pool,
    bytes: usize,
}

impl BlockingBudget {
    pub const fn new() -> Self {
        Self { ordinary: Pool::new(), large: Pool::new() }
    }

    /// Blocks until `bytes` are free, in order of arrival. A job that exceeds its pool takes the
    /// whole pool.
    pub fn lease(&self, bytes: usize) -> BlockingLease<'_> {
        let pool = if bytes <= ORDINARY_JOB_BYTES { &self.ordinary } else { &self.large };
        let bytes = bytes.min(POOL_BYTES);
        if bytes > 0 {
            let mut state = pool.lock();
            let ticket = state.next_ticket;
            state.next_ticket += 1;
            let must_wait = |state: &mut PoolState| state.admitted < ticket || state.free < bytes;
            state =
                pool.changed.wait_while(state, must_wait).unwrap_or_else(PoisonError::into_inner);
            state.free -= bytes;
            state.admitted += 1;
            pool.wake_waiters(&state);
        }
        BlockingLease { pool, bytes }
    }
}

impl Pool {
    const fn new() -> Self {
        let state = PoolState { free: POOL_BYTES, next_ticket: 0, admitted: 0 };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    fn lock(&self) -> MutexGuard<'_, PoolState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Checks for waiters first, because notifying costs a system call even when there are none.
    fn wake_waiters(&self, state: &PoolState) {
        if state.admitted < state.next_ticket {
            self.changed.notify_all();
        }
    }
}

impl Drop for BlockingLease<'_> {
    fn drop(&mut self) {
        if self.bytes > 0 {
            let mut state = self.pool.lock();
            state.free += self.bytes;
            self.pool.wake_waiters(&state);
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
            let second = scope.spawn(|| drop(budget.lease(ORDINARY_JOB_BYTES + 1)));
            while budget.large.lock().next_ticket < 2 {
                std::thread::yield_now();
            }
            drop(budget.lease(ORDINARY_JOB_BYTES));
            assert_eq!(budget.large.lock().admitted, 1);
            drop(first);
            second.join().unwrap();
        });
        assert_eq!([budget.ordinary.lock().free, budget.large.lock().free], [POOL_BYTES; 2]);
    }
}
