//! Chooses the ACLs to create, so that each restored topic is guarded as it was. No I/O.

use std::collections::BTreeSet;

use crate::archive::cluster_metadata::Acls;
use crate::client::Acl;

/// `topics` has each restored topic's old and new name. `groups` is `None` if the whole cluster is
/// restored. Otherwise no ACL may reach beyond those topics and these groups, so each pattern becomes
/// the names that it covered.
pub(super) fn choose(saved: &Acls, topics: &[(&str, &str)], groups: Option<&[&str]>) -> Acls {
    let mut chosen = BTreeSet::new();
    for acl in saved {
        let named = |name: &str| Acl {
            resource_name: name.to_owned(),
            pattern_type: Acl::LITERAL,
            ..acl.clone()
        };
        let covered = || topics.iter().filter(|(old, _)| acl.covers(old));
        match (acl.resource_type, groups) {
            (Acl::TOPIC, Some(_)) => chosen.extend(covered().map(|(_, new)| named(new))),
            (Acl::GROUP, Some(groups)) => {
                chosen.extend(groups.iter().filter(|it| acl.covers(it)).map(|it| named(it)))
            }
            (_, Some(_)) => {}
            (Acl::TOPIC, None) => {
                let renamed = Vec::from_iter(covered().filter(|(_, new)| !acl.covers(new)));
                if renamed.is_empty() || acl.pattern_type != Acl::LITERAL {
                    chosen.insert(acl.clone());
                }
                chosen.extend(renamed.into_iter().map(|(_, new)| named(new)));
            }
            (_, None) => drop(chosen.insert(acl.clone())),
        }
    }
    chosen
}
