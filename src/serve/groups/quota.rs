//! Shares a number of bytes between groups, so that a greedy client cannot lock others out.
//!
//! A group is charged to the client that last made it grow. It may not grow into the last
//! sixteenth of the bytes for each of three things that is large: the group itself, all that its
//! client holds, and all that its user or address holds. So there is room left for whoever is
//! more modest in any of these ways.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::net::IpAddr;
use std::sync::LazyLock;

const LARGE_GROUP: usize = 64 << 10;
/// A client, user or address is large once it holds one part in this many.
const LARGE_ONE_IN: usize = 64;
const RESERVE_ONE_IN: usize = 16;

/// Who is asking. Names are hashed, as a client id can be long.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    /// The user, or else the address.
    principal: u64,
    /// That, and the client id.
    client: u64,
}

fn hash(value: impl Hash) -> u64 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    HASHER.hash_one(value)
}

impl Owner {
    pub fn new(user: Option<&str>, address: IpAddr, client_id: &str) -> Self {
        let principal = hash(user.ok_or(address));
        Self { principal, client: hash((principal, client_id)) }
    }

    fn accounts(self) -> [u64; 2] {
        [self.principal, self.client]
    }
}

/// What one group holds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Charge {
    pub bytes: usize,
    /// Unknown for what was read from disk.
    owner: Option<Owner>,
}

pub struct Quota {
    capacity: usize,
    used: usize,
    accounts: HashMap<u64, usize>,
}

impl Quota {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, used: 0, accounts: HashMap::new() }
    }

    /// Whether `asker` may bring a group to `bytes`. Whatever does not grow it is allowed.
    pub fn admits(&self, charge: Charge, asker: Owner, bytes: usize) -> bool {
        let is_large = |account: &u64| {
            let is_charged = charge.owner.is_some_and(|owner| owner.accounts().contains(account));
            let held = self.accounts.get(account).copied().unwrap_or(0);
            held - if is_charged { charge.bytes } else { 0 } + bytes > self.capacity / LARGE_ONE_IN
        };
        let reserves = asker.accounts().into_iter().filter(is_large).count()
            + usize::from(bytes > LARGE_GROUP);
        let limit = self.capacity - reserves * (self.capacity / RESERVE_ONE_IN);
        bytes <= charge.bytes || self.used - charge.bytes + bytes <= limit
    }

    /// Notes that a group now holds `bytes`.
    pub fn update(&mut self, charge: &mut Charge, asker: Option<Owner>, bytes: usize) {
        if bytes == charge.bytes {
            return;
        }
        for account in charge.owner.into_iter().flat_map(Owner::accounts) {
            let rest = self.accounts.remove(&account).unwrap_or(0).saturating_sub(charge.bytes);
            self.accounts.extend((rest > 0).then_some((account, rest)));
        }
        let owner = if bytes > charge.bytes { asker } else { charge.owner.filter(|_| bytes > 0) };
        for account in owner.into_iter().flat_map(Owner::accounts) {
            *self.accounts.entry(account).or_default() += bytes;
        }
        self.used = self.used - charge.bytes + bytes;
        *charge = Charge { bytes, owner };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn owner(user: &str, client_id: &str) -> Owner {
        Owner::new(Some(user), [127, 0, 0, 1].into(), client_id)
    }

    #[test]
    fn whoever_is_more_modest_finds_room() {
        let mut quota = Quota::new(64 << 20);
        let mut charges = Vec::new();
        let mut fill = |asker: &dyn Fn(usize) -> Owner, bytes| {
            while quota.admits(Charge::default(), asker(charges.len()), bytes) {
                let mut charge = Charge::default();
                quota.update(&mut charge, Some(asker(charges.len())), bytes);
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
