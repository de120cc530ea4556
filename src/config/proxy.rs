//! The keys under `[serve]` that only the proxy has.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::Config;
use super::settings::{duration_or, require};
use crate::base::globs::TopicFilter;
use crate::base::{FileSource, Result};
use crate::client::{NodeId, Tcp};
use crate::serve::proxy;

impl Config {
    /// Each topic filter under `[serve]` defaults to the same key under `[offload]`.
    fn proxied_topics(&self) -> Result<TopicFilter> {
        let offloaded = self.offloaded_topics()?;
        Ok(TopicFilter {
            include: self.serve.topics.clone().or(offloaded.include),
            exclude: self.serve.exclude_topics.clone().unwrap_or(offloaded.exclude),
            internal: self.serve.internal_topics.unwrap_or(offloaded.internal),
            rules: offloaded.rules,
        })
    }

    /// What a proxy at `listen` must require of its clients. Off loopback, anonymous clients and
    /// plaintext passwords each need the config's explicit consent.
    pub async fn exposure(&self, listen: SocketAddr) -> Result<proxy::Exposure> {
        let keys = &self.serve;
        let mut is_plaintext = !listen.ip().is_loopback() && keys.tls.is_none();
        for broker in keys.upstream.iter().filter(|_| keys.upstream_tls.is_none()) {
            is_plaintext |= !broker.resolve().await.is_ok_and(|it| it.ip().is_loopback());
        }
        let exposure = proxy::Exposure {
            requires_login: !listen.ip().is_loopback()
                && !keys.allow_anonymous
                && keys.client_certificates.is_none(),
            refuses_passwords: is_plaintext && !keys.allow_plaintext_passwords,
        };
        require(
            !(exposure.requires_login && exposure.refuses_passwords),
            "off loopback, the proxy needs to be told what it may expose. If the brokers need no login, set \
             serve.allow_anonymous = true, which lets anyone who reaches it do what they allow this host. If \
             they do, add [serve.tls] and [serve.upstream_tls], or set serve.allow_plaintext_passwords = true",
        )?;
        Ok(exposure)
    }

    /// The defaults together stay under the 30 seconds that Kubernetes allows. On loopback there is
    /// seldom a load balancer to wait for.
    pub fn shutdown(&self, listen: SocketAddr) -> proxy::Shutdown {
        let delay = Duration::from_secs(if listen.ip().is_loopback() { 0 } else { 5 });
        proxy::Shutdown {
            delay: duration_or(self.serve.shutdown_delay, delay),
            timeout: duration_or(self.serve.shutdown_timeout, Duration::from_secs(20)),
        }
    }

    /// The proxy's settings. `None` without `serve.upstream`.
    pub fn proxy(&self) -> Result<Option<proxy::Settings>> {
        let keys = &self.serve;
        if keys.upstream.is_empty() {
            require(
                keys.topics.is_none()
                    && keys.exclude_topics.is_none()
                    && keys.internal_topics.is_none(),
                "the topic filters under [serve] need serve.upstream; without it, limit each user's `read`",
            )?;
            require(keys.broker_host.is_none(), "serve.broker_host needs serve.upstream")?;
            return require(
                keys.upstream_tls.is_none(),
                "[serve.upstream_tls] needs serve.upstream",
            )
            .map(|()| None);
        }
        require(
            keys.upstream_tls
                .as_ref()
                .is_none_or(|tls| tls.cert_file.is_none() && tls.key_file.is_none()),
            "the proxy has no certificate of its own, because every client would then act as its \
             owner; add [serve.client_certificates], or point serve.upstream at a SASL listener",
        )?;
        require(
            keys.broker_host.is_none() || keys.tls.is_some(),
            "serve.broker_host needs [serve.tls], because clients name a broker only in TLS",
        )?;
        let broker_ports: BTreeMap<_, _> =
            keys.broker_ports.iter().map(|(id, port)| (NodeId(id.0), port.get())).collect();
        let taken: BTreeSet<u16> =
            broker_ports.values().copied().chain([self.listen().port]).collect();
        require(
            taken.len() > broker_ports.len(),
            "each of serve.broker_ports needs a port of its own, other than that of serve.listen",
        )?;
        let tls = keys.upstream_tls.as_ref().map(|keys| keys.open("serve.upstream_tls"));
        let tcp = Tcp::new(tls.transpose()?);
        let issuer = self.issuer()?.map(FileSource::open).transpose()?;
        Ok(Some(proxy::Settings {
            upstream: keys.upstream.clone(),
            network: Arc::new(tcp.clone()),
            certificates: issuer.map(|issuer| proxy::CertificateRelay { issuer, tcp }),
            advertise: keys.advertise.clone(),
            broker_host: keys.broker_host.clone(),
            broker_port_base: keys.broker_port_base,
            broker_ports,
            broker_ids: keys.broker_ids.iter().map(|id| NodeId(id.0)).collect(),
            exposure: proxy::Exposure::default(),
            shutdown: proxy::Shutdown::default(),
            topics: self.proxied_topics()?,
            delete_records_trims: self.rules(|topic| Ok(topic.delete_records_trims))?,
            bypass_after: self.rules(|topic| Ok(topic.bypass_broker_after.map(|age| age.0)))?,
        }))
    }
}
