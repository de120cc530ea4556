//! Which port each broker is served on. It follows from the settings and the broker's id alone, so
//! that proxies behind one load balancer agree.

use std::collections::BTreeMap;

use crate::client::NodeId;

#[derive(Clone, Debug)]
pub struct Ports {
    pub base: u16,
    pub chosen: BTreeMap<NodeId, u16>,
}

impl Ports {
    /// `base` plus the id, counting on from `base` again after the highest port.
    pub fn of(&self, node: NodeId) -> u16 {
        let available = 0x1_0000 - i32::from(self.base);
        let counted = self.base + node.0.rem_euclid(available) as u16;
        self.chosen.get(&node).copied().unwrap_or(counted)
    }

    /// Of the brokers that share a port, one for which it was chosen gets it, or else the lowest.
    pub fn owner(&self, port: u16, nodes: impl IntoIterator<Item = NodeId>) -> Option<NodeId> {
        let sharing = nodes.into_iter().filter(|&node| self.of(node) == port);
        sharing.min_by_key(|node| (!self.chosen.contains_key(node), *node))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_id_has_a_port_and_a_collision_has_one_winner() {
        let mut ports = Ports { base: 19093, chosen: BTreeMap::new() };
        let ids = [0, 1, 46442, 46444, 100_001, i32::MAX].map(NodeId);
        assert_eq!(ids.map(|id| ports.of(id)), [19093, 19094, 65535, 19094, 26208, 24863]);
        assert_eq!(ports.owner(19094, ids), Some(NodeId(1)));
        ports.chosen.insert(NodeId(46444), 19093);
        assert_eq!([19093, 19094].map(|port| ports.owner(port, ids).unwrap().0), [46444, 1]);
    }
}
