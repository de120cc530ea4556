//! Certificates and users. Each comes as a `FileSource`, so that it can be loaded again.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio_rustls::rustls::ClientConfig;

use super::settings::require;
use super::{Config, keys};
use crate::base::{Error, FileSource, Reloading, Result, System};
use crate::protocol::tls::{self, ClientTrust, Issuer, ServerTls};
use crate::protocol::{Authenticator, Secret, User};

const PLAINTEXT_PASSWORDS: &str = "passwords would cross the network in clear; add [serve.tls], or set \
                         serve.allow_plaintext_passwords = true if that is meant";

impl keys::ClientTls {
    /// `table` names it in errors.
    pub(super) fn open(&self, table: &'static str) -> Result<Arc<Reloading<ClientConfig>>> {
        let keys = self.clone();
        let load = move || {
            require(
                keys.cert_file.is_some() == keys.key_file.is_some(),
                "give both cert_file and key_file, or neither",
            )?;
            let identity = keys.cert_file.as_deref().zip(keys.key_file.as_deref());
            tls::client_config(keys.ca_file.as_deref(), identity)
        };
        let files = [&self.ca_file, &self.cert_file, &self.key_file].into_iter().flatten();
        FileSource::new(files, load).open().map_err(|error| error.at(table))
    }
}

impl keys::User {
    fn check(&self) -> Result<()> {
        let can_log_in = match (&self.password, &self.password_file) {
            (Some(password), file) => file.is_none() && !password.0.is_empty(),
            (None, file) => file.is_some() || self.subject.is_some(),
        };
        let message = format!(
            "user {} needs either a password or a password_file, and not an empty one; or else the \
             subject of a certificate",
            self.name
        );
        require(can_log_in, &message)
    }

    fn load(&self) -> Result<User> {
        let from_file = self.password_file.as_deref().map(Secret::read).transpose()?;
        let password = from_file.or(self.password.clone());
        let Self { name, subject, read, write, .. } = self.clone();
        Ok(User { name, password, subject, read, write })
    }
}

impl Config {
    /// The listener's TLS. `None` without `[serve.tls]`.
    pub fn tls(&self) -> Result<Option<FileSource<ServerTls>>> {
        let clients = self.serve.client_certificates.as_ref().map(|keys| ClientTrust {
            ca_file: keys.ca_file.clone(),
            crl_files: keys.crl_files.clone(),
            is_required: !self.serve.upstream.is_empty(),
        });
        let Some(keys) = &self.serve.tls else {
            require(clients.is_none(), "[serve.client_certificates] needs [serve.tls]")?;
            return Ok(None);
        };
        let trusted = self.serve.client_certificates.iter();
        let trusted = trusted.flat_map(|it| it.crl_files.iter().chain([&it.ca_file]));
        let keys::Tls { cert_file, key_file } = keys.clone();
        let load =
            move || ServerTls::load(&cert_file, &key_file, clients.as_ref(), System::real().now());
        Ok(Some(FileSource::new(trusted.chain([&keys.cert_file, &keys.key_file]), load)))
    }

    /// A proxy's issuing key. `None` unless it is a proxy that takes client certificates.
    pub fn issuer(&self) -> Result<Option<FileSource<Issuer>>> {
        let Some(keys) = &self.serve.client_certificates else { return Ok(None) };
        let at_table = |error: Error| error.at("serve.client_certificates");
        if self.serve.upstream.is_empty() {
            let has_no_issuer = keys.issuer_cert_file.is_none() && keys.issuer_key_file.is_none();
            let message = "subjects and the issuer's files need serve.upstream; without it, give \
                           each of [[serve.users]] a subject";
            return require(has_no_issuer && keys.subjects.is_empty(), message)
                .map(|()| None)
                .map_err(at_table);
        }
        let (Some(cert_file), Some(key_file), Some(_), Some(_)) = (
            &keys.issuer_cert_file,
            &keys.issuer_key_file,
            keys.subjects.first(),
            &self.serve.upstream_tls,
        ) else {
            return Err(at_table(Error::usage(
                "a proxy also needs issuer_cert_file, issuer_key_file, the allowed subjects and \
                 [serve.upstream_tls]; see docs/proxy.md",
            )));
        };
        let message = "choose either serve.allow_anonymous or [serve.client_certificates]";
        require(!self.serve.allow_anonymous, message)?;
        let (cert, key, subjects) = (cert_file.clone(), key_file.clone(), keys.subjects.clone());
        let load = move || Issuer::load(&cert, &key, subjects.clone(), System::real().now());
        Ok(Some(FileSource::new([cert_file, key_file], load)))
    }

    /// The users of a server that has no upstream. `None` if its clients are anonymous, or it has one.
    pub fn users(&self, listen: SocketAddr) -> Result<Option<FileSource<Authenticator>>> {
        let keys = &self.serve;
        if !keys.upstream.is_empty() {
            let message =
                "with serve.upstream the broker authenticates clients; remove [[serve.users]]";
            return require(keys.users.is_empty(), message).map(|()| None);
        }
        let has_subjects = keys.users.iter().any(|user| user.subject.is_some());
        require(
            !has_subjects || keys.client_certificates.is_some(),
            "a user's subject needs [serve.client_certificates]",
        )?;
        if keys.users.is_empty() {
            require(
                keys.client_certificates.is_none(),
                "[serve.client_certificates] needs [[serve.users]], each with a subject",
            )?;
            let message = "this address would let anyone read the whole archive; add [[serve.users]], \
                           or set serve.allow_anonymous = true if that is meant";
            return require(listen.ip().is_loopback() || keys.allow_anonymous, message)
                .map(|()| None);
        }
        require(!keys.allow_anonymous, "choose either serve.allow_anonymous or [[serve.users]]")?;
        let names: BTreeSet<_> = keys.users.iter().map(|user| &user.name).collect();
        require(names.len() == keys.users.len(), "two of [[serve.users]] have the same name")?;
        keys.users.iter().try_for_each(keys::User::check)?;
        require(
            listen.ip().is_loopback() || keys.tls.is_some() || keys.allow_plaintext_passwords,
            PLAINTEXT_PASSWORDS,
        )?;
        let users = keys.users.clone();
        let load = move || {
            users.iter().map(keys::User::load).collect::<Result<_>>().map(Authenticator::new)
        };
        Ok(Some(FileSource::new(keys.users.iter().flat_map(|user| &user.password_file), load)))
    }
}
