//! Which port each broker is served on. It follows from the settings and the broker's id alone, so
//! that proxies behind one load balancer agree.

use std::collections::BTreeMap;

use crate::client::NodeId;

#[derive(Clone, Debug)]
pub struct Ports {
    pub base: u16,
    /// Ports that the settings give to particular brokers.
    pub configured: BTreeMap<NodeId, u16>,
}

impl Ports {
    /// The broker's configured port, or else `base` plus its id, wrapping round to `base` after
    /// 65535.
    pub fn of(&self, node: NodeId) -> u16 {
        let available = 0x1_0000 - i32::from(self.base);
        let counted = self.base + node.0.rem_euclid(available) as u16;
        self.configured.get(&node).copied().unwrap_or(counted)
    }

    /// The broker that `port` leads to. If several share it, one that is configured for it wins, or
    /// else the lowest id.
    pub fn owner(&self, port: u16, nodes: impl IntoIterator<Item = NodeId>) -> Option<NodeId> {
        let sharing = nodes.into_iter().filter(|&node| self.of(node) == port);
        sharing.min_by_key(|node| (!self.configured.contains_key(node), *node))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_id_has_a_port_and_a_collision_has_one_winner() {
        let mut ports = Ports { base: 19093, configured: BTreeMap::new() };
        let ids = [0, 1, 46442, 46444, 100_001, i32::MAX].map(NodeId);
        assert_eq!(ids.map(|id| ports.of(id)), [19093, 19094, 65535, 19094, 26208, 24863]);
        assert_eq!(ports.owner(19094, ids), Some(NodeId(1)));
        ports.configured.insert(NodeId(46444), 19093);
        assert_eq!([19093, 19094].map(|port| ports.owner(port, ids).unwrap().0), [46444, 1]);
    }
}
