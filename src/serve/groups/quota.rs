//! Shares a number of bytes between groups, so that a greedy client cannot lock others out.
//!
//! A group is charged to the client that last made it grow. Three things can count as large: the
//! group, its client's total, and its user's or address's total. For each that is large, the group
//! is kept out of another sixteenth of the capacity. So a client that is smaller in any of these
//! ways still finds free memory.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::net::IpAddr;
use std::sync::LazyLock;

const LARGE_GROUP: usize = 64 << 10;
/// A client, user or address is large once it holds one part in this many.
const LARGE_ONE_IN: usize = 64;
const RESERVE_ONE_IN: usize = 16;

/// The client that sent a request. Names are hashed, since a client id can be long.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Requester {
    /// The user, or else the address.
    principal: u64,
    /// The principal together with the client id.
    client: u64,
}

fn hash(value: impl Hash) -> u64 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    HASHER.hash_one(value)
}

impl Requester {
    pub fn new(user: Option<&str>, address: IpAddr, client_id: &str) -> Self {
        let principal = hash(user.ok_or(address));
        Self { principal, client: hash((principal, client_id)) }
    }

    fn accounts(self) -> [u64; 2] {
        [self.principal, self.client]
    }
}

/// The bytes that one group holds, and the client that they are charged to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Charge {
    pub bytes: usize,
    /// `None` for a group that was read from disk.
    owner: Option<Requester>,
}

pub struct Quota {
    capacity: usize,
    used: usize,
    /// The bytes that are charged to each principal and each client.
    accounts: HashMap<u64, usize>,
}

impl Quota {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, used: 0, accounts: HashMap::new() }
    }

    /// Whether `requester` may bring the group that has `charge` to `bytes`. A change that does not
    /// grow the group is always allowed.
    pub fn admits(&self, charge: Charge, requester: Requester, bytes: usize) -> bool {
        let is_large = |account: &u64| {
            let is_charged = charge.owner.is_some_and(|owner| owner.accounts().contains(account));
            let held = self.accounts.get(account).copied().unwrap_or(0);
            let other_groups = held - if is_charged { charge.bytes } else { 0 };
            other_groups + bytes > self.capacity / LARGE_ONE_IN
        };
        let reserves = requester.accounts().into_iter().filter(is_large).count()
            + usize::from(bytes > LARGE_GROUP);
        let limit = self.capacity - reserves * (self.capacity / RESERVE_ONE_IN);
        bytes <= charge.bytes || self.used - charge.bytes + bytes <= limit
    }

    /// Notes that a group now holds `bytes`.
    pub fn update(&mut self, charge: &mut Charge, requester: Option<Requester>, bytes: usize) {
        if bytes == charge.bytes {
            return;
        }
        for account in charge.owner.into_iter().flat_map(Requester::accounts) {
            let remaining =
                self.accounts.remove(&account).unwrap_or(0).saturating_sub(charge.bytes);
            self.accounts.extend((remaining > 0).then_some((account, remaining)));
        }
        let owner =
            if bytes > charge.bytes { requester } else { charge.owner.filter(|_| bytes > 0) };
        for account in owner.into_iter().flat_map(Requester::accounts) {
            *self.accounts.entry(account).or_default() += bytes;
        }
        self.used = self.used - charge.bytes + bytes;
        *charge = Charge { bytes, owner };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn owner(user: &str, client_id: &str) -> Requester {
        Requester::new(Some(user), [127, 0, 0, 1].into(), client_id)
    }

    #[test]
    fn a_smaller_group_client_or_user_fits_after_larger_ones_are_refused() {
        let mut quota = Quota::new(64 << 20);
        let mut charges = Vec::new();
        let mut fill = |requester: &dyn Fn(usize) -> Requester, bytes| {
            while quota.admits(Charge::default(), requester(charges.len()), bytes) {
                let mut charge = Charge::default();
                quota.update(&mut charge, Some(requester(charges.len())), bytes);
                charges.push(charge);
            }
            quota.used >> 20
        };
        assert_eq!(fill(&|_| owner("greedy", "one"), 1 << 20), 52);
        assert_eq!(fill(&|_| owner("greedy", "one"), 4096), 56);
        assert_eq!(fill(&|nth| owner("greedy", &nth.to_string()), 4096), 60);
        assert_eq!(fill(&|nth| owner(&nth.to_string(), "one"), 4096), 64);
        assert!(quota.admits(charges[0], owner("greedy", "one"), 1 << 20));
        assert!(!quota.admits(charges[0], owner("greedy", "one"), (1 << 20) + 1));

        charges.iter_mut().for_each(|charge| quota.update(charge, None, 0));
        assert_eq!((quota.used, quota.accounts.len()), (0, 0));
    }
}
